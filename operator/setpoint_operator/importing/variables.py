"""A container's environment: what the kubelet would make of it, and what of it carries over."""

import re
from collections.abc import Mapping

from setpoint_operator.importing.command import NO_KEY, VllmCommand
from setpoint_operator.importing.draft import Draft, Object
from setpoint_operator.importing.shell import UNKNOWN, Variables

ConfigMaps = Mapping[str, Mapping[str, object]]  # those in the file

CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "TRANSFORMERS_CACHE")
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_KEY_VARIABLE = "VLLM_API_KEY"


def variables_of(container: Object, config_maps: ConfigMaps) -> Variables:
    variables = Variables()
    for source in container.get("envFrom") or ():
        entries = config_maps.get((source.get("configMapRef") or {}).get("name", ""))
        variables.is_whole &= entries is not None
        variables.values |= {
            source.get("prefix", "") + name: str(each) for name, each in (entries or {}).items()
        }
    for each in container.get("env") or ():
        name, source = each["name"], each.get("valueFrom")
        if source:
            entry = source.get("configMapKeyRef") or {}
            value = str(config_maps.get(entry.get("name", ""), {}).get(entry.get("key", ""), UNKNOWN + name))
        else:
            value = expanded(str(each.get("value", "")), variables)
        variables.values[name] = value
    return variables


def expanded(text: str, variables: Variables) -> str:
    """As the kubelet does, which knows only $(NAME)."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda use: variables.value(use[1]) if use[1] else "$", text)


def add_key(container: Object, command: VllmCommand, variables: Mapping[str, str], draft: Draft) -> None:
    """One from a Secret becomes a tenant's."""
    name = (command.value_of("--api-key") or UNKNOWN + _KEY_VARIABLE).removeprefix(UNKNOWN)
    secrets = (_secret_of(each) for each in container.get("env") or () if each["name"] == name)
    if secret := next(secrets, None):
        draft.set("tenants", [{"name": "default", "keySecretRef": secret}], "the API key")
    elif _KEY_VARIABLE in variables:
        draft.leave_out(f"env {_KEY_VARIABLE}", NO_KEY)
    if _KEY_VARIABLE in variables and container.get("envFrom"):  # or vLLM would refuse the gateway
        draft.extend("pod.env", [{"name": _KEY_VARIABLE, "value": ""}], f"env {_KEY_VARIABLE}")


def add_variables(container: Object, command: VllmCommand, draft: Draft, *, keeps_cache: bool) -> None:
    exported = [{"name": name, "value": each.replace("$", "$$")} for name, each in command.exported.items()]
    for variable in (*(container.get("env") or ()), *exported):
        name, origin = variable["name"], f"env {variable['name']}"
        if name == _KEY_VARIABLE:
            continue
        if UNKNOWN in str(variable.get("value")):
            draft.leave_out(origin, "only running the script would tell its value")
        elif name == "HOME" or (name in CACHE_VARIABLES and not keeps_cache):
            draft.leave_out(
                origin, "pods have their own folders, and spec.source.cacheClaimName keeps downloads"
            )
        elif name in _TOKEN_VARIABLES and draft.is_on_hub and (secret := _secret_of(variable)):
            draft.set("source.tokenSecretRef", secret, origin)
        else:
            draft.extend("pod.env", [variable], origin)
    for source in container.get("envFrom") or ():
        if draft.extend("pod.envFrom", [source], "envFrom") and (secret := source.get("secretRef")):
            draft.to_check.append(
                f"Secret {secret['name']} must have no {_KEY_VARIABLE}: keys go in spec.tenants"
            )


def _secret_of(variable: Object) -> Object | None:
    secret = (variable.get("valueFrom") or {}).get("secretKeyRef")
    return {"name": secret["name"], "key": secret["key"]} if secret and not secret.get("optional") else None
