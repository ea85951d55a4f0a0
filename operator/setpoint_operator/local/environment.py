"""What a cluster would put in a process's environment, from the spec and the Secrets in its file."""

from collections.abc import Mapping

from setpoint_operator.control.backend import StalledError
from setpoint_operator.spec import Spec
from setpoint_operator.spec.pod import AnyPod
from setpoint_operator.spec.source import S3Spec
from setpoint_operator.spec.tenancy import SecretKeyRef

Secrets = Mapping[str, Mapping[str, bytes]]


def engine_environment(spec: Spec, secrets: Secrets) -> dict[str, str]:
    token = spec.source.token_secret_ref
    variables = {"HF_TOKEN": _entry(token, secrets).strip()} if token else {}
    return variables | variables_of(spec.pod, secrets)


def variables_of(pod: AnyPod, secrets: Secrets) -> dict[str, str]:
    variables: dict[str, str] = {}
    for source in pod.env_from or []:
        if not (whole := source.secret_ref):
            raise StalledError("InvalidSpec", "pod.envFrom names a ConfigMap, which needs a cluster")
        entries = secrets.get(whole.name, {}) if whole.optional else _secret(whole.name, secrets)
        variables |= {
            (source.prefix or "") + name: _text(each) for name, each in entries.items() if "=" not in name
        }
    for variable in pod.env or []:
        if not variable.value_from:
            variables[variable.name] = variable.value or ""
        elif reference := variable.value_from.secret_key_ref:
            variables[variable.name] = _entry(reference, secrets)
        else:
            origin = "the pod's fields" if variable.value_from.field_ref else "a ConfigMap"
            raise StalledError(
                "InvalidSpec", f"pod.env {variable.name} is from {origin}, which needs a cluster"
            )
    return variables


def fetch_environment(spec: Spec, secrets: Secrets) -> dict[str, str]:
    s3 = spec.source.s3 or S3Spec()
    credentials = _secret(s3.credentials_secret_name, secrets) if s3.credentials_secret_name else {}
    usable = {name: _text(value) for name, value in credentials.items() if name.isidentifier()}
    return usable | s3.variables() | engine_environment(spec, secrets)


def _secret(name: str, secrets: Secrets) -> Mapping[str, bytes]:
    if name not in secrets:
        raise StalledError("WorkloadFailing", f"Secret {name} is missing; add it to the manifest's file")
    return secrets[name]


def _entry(reference: SecretKeyRef, secrets: Secrets) -> str:
    if (value := _secret(reference.name, secrets).get(reference.key)) is None:
        raise StalledError("WorkloadFailing", f"Secret {reference.name} has no entry {reference.key}")
    return _text(value)


def _text(value: bytes) -> str:
    return value.decode(errors="replace").replace("\0", "")
