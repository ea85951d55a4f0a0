"""Decides whether this vLLM is one whose knobs we can move. Its scheduler's interface isn't public."""

import re
from copy import copy
from importlib import import_module
from importlib.metadata import version
from inspect import unwrap
from typing import Any

OLDEST, NEWEST = (0, 20), (0, 35)
KNOWN = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
_METHODS = ("schedule", "update_from_output", "add_request", "finish_requests")
_LIMITS = ("max_num_running_reqs", "max_num_scheduled_tokens", "long_prefill_token_threshold")


def vllm_version() -> str:
    return version("vllm")


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", vllm_version())[:2]))


def stock_scheduler(config: Any) -> Any:
    """The class that vLLM would have chosen without `--scheduler-cls`."""
    settings = copy(config.scheduler_config)
    settings.scheduler_cls = None
    if _is_diffusion(config):  # this choice is made earlier, and only if the flag is absent
        kind = "Async" * bool(settings.async_scheduling)
        settings.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.Diffusion{kind}Scheduler"
    return unwrap(type(settings).get_scheduler_cls)(settings)


def why_not_tunable(config: Any) -> str | None:
    try:
        return _first_obstacle(config)
    except Exception as error:
        return plugin_fault(error)


def plugin_fault(error: Exception) -> str:
    return f"the plugin failed on vLLM {vllm_version()} with {error!r:.200}"


def _first_obstacle(config: Any) -> str | None:
    name = f"vLLM {vllm_version()}"
    if not OLDEST <= release() <= NEWEST:
        return f"{name} isn't one that the plugin knows, which are {KNOWN}"
    if _is_diffusion(config):
        return "a diffusion model has scheduling rules of its own"
    scheduler = stock_scheduler(config)
    missing = [method for method in _METHODS if not hasattr(scheduler, method)]
    versions = (vars(each)["schedule"] for each in scheduler.__mro__ if "schedule" in vars(each))
    read = {each for method in versions for each in unwrap(method).__code__.co_names}
    missing += [limit for limit in _LIMITS if limit not in read]
    if missing:
        return f"{name} has a changed scheduler, without {', '.join(missing)}"
    return None if can_tag_requests() else f"{name} has changed how requests reach its scheduler"


def can_tag_requests() -> bool:
    try:
        fields = import_module("vllm.v1.engine").EngineCoreRequest.__struct_fields__
        client = import_module("vllm.v1.engine.core_client").EngineCoreClient
    except (ImportError, AttributeError):
        return False
    return hasattr(client, "add_request_async") and {"cache_salt", "priority", "trace_headers"} <= set(fields)


def _is_diffusion(config: Any) -> bool:
    return getattr(config, "diffusion_config", None) is not None
