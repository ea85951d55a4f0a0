"""How commands are listed, and what --context does."""

import os
from typing import Any

from typer.core import TyperCommand, TyperGroup

from setpoint_cli.support import CommandError

GROUPS = {
    "Plan, with no GPU": ("plan", "profile", "bench"),
    "Run": ("up", "attach", "import", "validate", "render"),
    "Look and measure": ("status", "report", "why", "usage", "probe", "export", "save"),
    "Run one part by hand": ("serve", "check", "gateway", "operator", "fetch"),
}


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), self.commands[n].get_short_help_str(90)) for n in names])


class ClusterCommand(TyperCommand):
    """One that takes --context, which as with kubectl brings its own namespace."""

    def invoke(self, ctx: Any) -> Any:
        if context := ctx.params["_context"]:
            from setpoint_operator.kube.client.api import CONTEXT_VARIABLE

            os.environ[CONTEXT_VARIABLE] = context
            ctx.params["namespace"] = ctx.params["namespace"] or _namespace_of(context)
        return super().invoke(ctx)


def _namespace_of(context: str) -> str:
    # Not `list_kube_config_contexts`, which fails where the current context is unset or broken.
    from kubernetes.config.kube_config import KUBE_CONFIG_DEFAULT_LOCATION, KubeConfigMerger

    try:
        config = KubeConfigMerger(KUBE_CONFIG_DEFAULT_LOCATION).config
        contexts = {each["name"]: each["context"].value for each in (config["contexts"] if config else ())}
    except Exception as error:  # a damaged kubeconfig raises whatever parsing it raised
        cause = " ".join(str(error).split())
        raise CommandError(f"no cluster is configured ({cause}); check KUBECONFIG") from None
    if context not in contexts:
        raise CommandError(
            f"there is no context {context!r}; your kubeconfig has {', '.join(contexts) or 'none'}"
        )
    return str(contexts[context].get("namespace") or "default")
