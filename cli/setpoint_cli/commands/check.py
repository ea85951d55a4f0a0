"""`setpoint check`."""

from typing import Annotated

from typer import Argument, Option

from setpoint_cli.support import Host, bind, explained, require_engine, start_logging
from setpoint_cli.termination import exit_on_sigterm


def check(
    model: Annotated[str, Argument(help="A Hugging Face id, or a folder.")],
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    max_model_len: Annotated[int | None, Option(min=2, help="As for `setpoint serve`.")] = None,
    tensor_parallel_size: Annotated[int, Option(min=1, help="As for `setpoint serve`.")] = 1,
    speculative_config: Annotated[str | None, Option(metavar="JSON", help="As for `setpoint serve`.")] = None,
    host: Host = "127.0.0.1",
    port: Annotated[
        int | None, Option(min=1, max=65535, help="Once it has passed, answer probes here until stopped.")
    ] = None,
) -> None:
    """Check that the bundled engine serves a model, without loading it.

    It needs no GPU, and downloads no weights. `setpoint up` and the operator do this before a rollout.

    \b
    Examples:
      setpoint check HuggingFaceTB/SmolLM2-135M-Instruct
    """
    exit_on_sigterm()
    require_engine()
    from setpoint_engine.core.errors import SettingError
    from setpoint_engine.core.speculation import Speculation
    from setpoint_engine.model.drafting.loading import check_draft
    from setpoint_engine.model.loading.checkpoint import Checkpoint
    from setpoint_engine.model.loading.model import check_model
    from setpoint_engine.passed_check import answer_probes

    start_logging()
    with explained(SettingError):
        checkpoint = Checkpoint(model, revision)
        check_model(checkpoint, max_model_len=max_model_len, ranks=tensor_parallel_size)
        if speculative_config:
            check_draft(Speculation.parse(speculative_config), checkpoint)
    print(f"{model} has passed{f', at commit {checkpoint.commit}' if checkpoint.commit else ''}.", flush=True)
    if port:
        answer_probes(bind(host, port), checkpoint.commit)
