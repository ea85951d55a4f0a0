"""The ways in to a gateway: its Service, and an Ingress or an HTTPRoute that leaves streams alone."""

from setpoint_engine.core.wire import MEDIA_BODY_BYTES
from setpoint_gateway.config import GENERATING, LONGEST_SILENCE_SECONDS, POOLING, TOKENIZER_INFO, TOKENIZING
from setpoint_operator.kube.objects.common import GATEWAY, PORT, Object, Owner
from setpoint_operator.spec.gateway import FrontSpec, HttpRouteSpec, IngressSpec, ServiceSpec

# Only what is for clients: /admin and /metrics stay inside the cluster.
_PREFIX = "/v1"
_OTHER_PATHS = [
    path
    for path in (*GENERATING, *POOLING, *TOKENIZING, TOKENIZER_INFO)
    if not path.startswith(f"{_PREFIX}/")
]
# An Ingress has no field for these. By default, ingress-nginx ends a request after 60 s of silence.
_FOR_STREAMS = {
    "nginx.ingress.kubernetes.io/proxy-buffering": "off",
    "nginx.ingress.kubernetes.io/proxy-read-timeout": str(LONGEST_SILENCE_SECONDS),
    "nginx.ingress.kubernetes.io/proxy-send-timeout": str(LONGEST_SILENCE_SECONDS),
    "nginx.ingress.kubernetes.io/proxy-body-size": f"{MEDIA_BODY_BYTES >> 20}m",
    "haproxy.org/timeout-server": f"{LONGEST_SILENCE_SECONDS}s",
}
_NO_TIME_LIMIT = {"timeouts": {"request": "0s"}}  # it would count the whole stream, and Envoy's is 15 s


def service(owner: Owner, spec: FrontSpec) -> Object:
    given = spec.service or ServiceSpec()
    body = {
        "selector": owner.labels(GATEWAY),
        "ports": [{"name": "http", "port": PORT, "targetPort": "http"}],
        **given.model_dump(include={"type"}, exclude_defaults=True),
    }
    return _named_as_its_owner(owner, "Service", body, given.annotations)


def service_url(owner: Owner) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{PORT}"


def exposure(owner: Owner, spec: FrontSpec) -> list[Object]:
    ingresses = [_ingress(owner, spec.ingress)] if spec.ingress else []
    return ingresses + ([_http_route(owner, spec.http_route)] if spec.http_route else [])


def _ingress(owner: Owner, spec: IngressSpec) -> Object:
    backend = {"service": {"name": owner.name, "port": {"number": PORT}}}
    paths = [
        {"path": _PREFIX, "pathType": "Prefix"},
        *({"path": path, "pathType": "Exact"} for path in _OTHER_PATHS),
    ]
    rule: Object = {"http": {"paths": [path | {"backend": backend} for path in paths]}}
    body: Object = {"rules": [rule | ({"host": spec.host} if spec.host else {})]}
    if spec.class_name:
        body["ingressClassName"] = spec.class_name
    if spec.tls_secret_name:
        body["tls"] = [{"secretName": spec.tls_secret_name} | ({"hosts": [spec.host]} if spec.host else {})]
    return _named_as_its_owner(owner, "Ingress", body, _FOR_STREAMS | (spec.annotations or {}))


def _http_route(owner: Owner, spec: HttpRouteSpec) -> Object:
    """Two rules, since the first releases of the Gateway API allow eight matches in each."""
    rules = [
        {
            "matches": [{"path": {"type": kind, "value": path}} for path in paths],
            "backendRefs": [{"name": owner.name, "port": PORT}],
        }
        | (_NO_TIME_LIMIT if spec.timeouts else {})
        for kind, paths in (("PathPrefix", [_PREFIX]), ("Exact", _OTHER_PATHS))
    ]
    body = spec.model_dump(include={"parent_refs", "hostnames"}, exclude_none=True) | {"rules": rules}
    return _named_as_its_owner(owner, "HTTPRoute", body, spec.annotations)


def _named_as_its_owner(owner: Owner, kind: str, spec: Object, annotations: dict[str, str] | None) -> Object:
    child = owner.child(kind, GATEWAY, name=owner.name, spec=spec)
    if annotations:
        child["metadata"]["annotations"] = annotations
    return child
