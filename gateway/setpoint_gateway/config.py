"""The gateway's config file. The operator writes it, and the gateway follows its changes."""

from pydantic import BaseModel


class PodSelector(BaseModel, frozen=True):
    namespace: str
    labels: dict[str, str]
    port: int


class GatewayConfig(BaseModel, frozen=True):
    engines: list[str] = []  # base URLs
    pods: PodSelector | None = None  # instead of `engines`, to find them by watching Kubernetes


def pod_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
