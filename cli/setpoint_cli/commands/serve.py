"""`setpoint serve`. Where vLLM has the same feature, the flag is vLLM's."""

import json
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option
from typer.core import TyperCommand

from setpoint_cli.options.knobs import flag_of, knobs_in, with_knob_flags
from setpoint_cli.options.vllm_flags import translate
from setpoint_cli.support import (
    CommandError,
    Host,
    Port,
    bind,
    explained,
    require_engine,
    start_logging,
)
from setpoint_cli.termination import exit_on_sigterm
from setpoint_engine.adapter_set import sources_in
from setpoint_engine.core.config import Admission, Preemption
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_engine.core.speculation import Speculation
from setpoint_engine.core.wire import COMMIT_VARIABLE, GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_engine.model.loading import transformers_reader
from setpoint_engine.server.chat.formats import CALL_FORMATS, THINKING_FORMATS
from setpoint_engine.server.settings import EngineSettings
from setpoint_engine.supervision import admin_token

DType = Literal["auto", "float32", "bfloat16", "float16", "float", "half"]


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [flag for each in self.get_params(ctx) for flag in (*each.opts, *each.secondary_opts)]
        ours, notes = translate(args, flags)
        for note in notes:
            print(f"note: {note}", file=sys.stderr)
        return super().parse_args(ctx, ours)


@with_knob_flags(before="speculative_config")
def serve(
    context: Context,
    model: Annotated[str, Argument(help="A Hugging Face id, or a folder.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[
        str | None, Option(envvar="SETPOINT_API_KEY", help="Guards every route but the probes and metrics.")
    ] = None,
    gateway_only: Annotated[
        bool,
        Option(
            envvar=GATEWAY_ONLY_VARIABLE,
            help="Refuse requests that don't come through a gateway with the admin token.",
        ),
    ] = False,
    speculative_config: Annotated[
        str | None,
        Option(metavar="JSON", help='Where drafts come from: {"method": "ngram"}, or {"model": "ID"}.'),
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="The name that clients use. May be repeated.")
    ] = None,
    dtype: Annotated[
        DType, Option(help="Of weights and KV; auto is the checkpoint's, and 16 bits on a GPU.")
    ] = "auto",
    max_model_len: Annotated[
        str | None,
        Option(metavar="TOKENS", help="Most in prompt and answer together, such as 4096 or 4K."),
    ] = None,
    lora_modules: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A PEFT adapter, by hub id or folder, served as that model name."),
    ] = None,
    enable_lora: Annotated[
        bool, Option("--enable-lora", help="Taken as in vLLM. Adapters are served without it too.")
    ] = False,
    tool_call_parser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"How the model writes calls: {', '.join(CALL_FORMATS)}.",
            show_default="from its template",
        ),
    ] = None,
    reasoning_parser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"How it marks its thinking: {', '.join(THINKING_FORMATS)}.",
            show_default="from its template",
        ),
    ] = None,
    quantization: Annotated[
        Literal["none", "int8", "int4"], Option(help="Round weights to 8 or 4 bits as they load. For CPUs.")
    ] = "none",
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="auto takes a GPU if there is one.")
    ] = "auto",
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "triton"],
        Option(help="Which kernels to run."),
    ] = "auto",
    threads: Annotated[
        int | None,
        Option(min=1, max=1024, help="By default, the cores that we may use."),
    ] = None,
    tensor_parallel_size: Annotated[
        int, Option(min=1, max=64, help="GPUs, or CPU processes, to divide the model among.")
    ] = 1,
    admission: Annotated[
        Admission, Option(help="When a waiting request may start.")
    ] = Admission.MAX_UTILIZATION,
    preemption_mode: Annotated[
        Preemption, Option(help="What happens to a preempted request's KV.")
    ] = Preemption.AUTO,
    enable_chunked_prefill: Annotated[bool, Option(help="Split long prompts over steps.")] = True,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of prompts seen before.")] = True,
    max_waiting_requests: Annotated[
        int, Option(min=0, help="Beyond these, requests get a 503.")
    ] = EngineSettings.max_waiting,
    capacity_num_seqs: Annotated[
        int, Option(min=1, help="The most that maxNumSeqs can be set to.")
    ] = Capacity.max_num_seqs,
    capacity_num_batched_tokens: Annotated[
        int,
        Option(min=1, help="The most that maxNumBatchedTokens can be set to."),
    ] = Capacity.max_num_batched_tokens,
    stall_seconds: Annotated[
        float,
        Option(min=0.1, max=86400, help="A step with no progress for this long fails /health."),
    ] = EngineSettings.stall_seconds,
    memory_limit: Annotated[
        int | None, Option(min=1, help="In bytes. By default, the container's limit.")
    ] = None,
    swap_space: Annotated[
        float | None,
        Option(min=0, max=4096, help="In GiB.", show_default="5% of memory"),
    ] = None,
    block_size: Annotated[
        int, Option(min=1, max=1024, help="Tokens in a KV block.")
    ] = EngineSettings.block_size,
    num_gpu_blocks_override: Annotated[
        int | None, Option(min=1, help="Use at most this many KV blocks.")
    ] = None,
    **knob_flags: float | None,
) -> None:
    """Serve one model over the OpenAI API, with no tuner.

    The knobs, from --max-num-seqs to --num-speculative-tokens, also change live through /admin/knobs.
    vLLM's spellings work, and a flag of vLLM's that has no match here is refused with what to do instead.

    \b
    Examples:
      setpoint serve HuggingFaceTB/SmolLM2-135M-Instruct --max-num-seqs 32
      setpoint serve Qwen/Qwen3-0.6B -tp 2 --max-model-len 8K --host 0.0.0.0
    """
    exit_on_sigterm()
    require_engine()
    if context.args and not served_model_name:  # vLLM takes several names after that one flag
        raise CommandError(f"unexpected argument {context.args[0]!r}; give one MODEL")
    if not (stall_seconds > 0 and (swap_space or 0) >= 0):  # NaN passes a range check
        raise CommandError("--stall-seconds and --swap-space must be numbers")
    if os.environ.get("VLLM_API_KEY") and not api_key:
        print("note: VLLM_API_KEY isn't read, so no key is needed. Set SETPOINT_API_KEY.", file=sys.stderr)
    with explained(SettingError):
        speculation = None if speculative_config is None else Speculation.parse(speculative_config)
    capacity = Capacity(capacity_num_seqs, capacity_num_batched_tokens)
    settings = EngineSettings(
        model=model,
        revision=os.environ.get(COMMIT_VARIABLE) or revision,
        served_model_names=(*(served_model_name or ()), *context.args),
        dtype={"float": "float32", "half": "float16"}.get(dtype, dtype),
        quantization=None if quantization == "none" else quantization,
        device=device,
        kernels=kernels,
        tensor_parallel_size=tensor_parallel_size,
        threads=threads,
        max_model_len=_token_count(max_model_len),
        adapters=_adapters(lora_modules or ()),
        tool_call_parser=_one_of(CALL_FORMATS, "--tool-call-parser", tool_call_parser),
        reasoning_parser=_one_of(THINKING_FORMATS, "--reasoning-parser", reasoning_parser),
        speculation=speculation,
        knobs=_starting_values(capacity, speculation) | knobs_in(knob_flags),
        capacity=capacity,
        admission=admission,
        preemption=preemption_mode,
        chunked_prefill=enable_chunked_prefill,
        prefix_caching=enable_prefix_caching,
        max_waiting=max_waiting_requests,
        memory_limit=memory_limit,
        swap_bytes=None if swap_space is None else int(swap_space * 2**30),
        block_size=block_size,
        max_blocks=num_gpu_blocks_override,
        api_key=api_key,
        admin_token=admin_token(),
        gateway_only=gateway_only,
        stall_seconds=stall_seconds,
    )
    with _naming_flags():
        settings.starting_knobs()
        listener = bind(host, port)
        start_logging()
        transformers_reader.warm_up()
        from setpoint_engine.server.serve import serve as run

        if problem := run(settings, listener):
            raise CommandError(problem)


@contextmanager
def _naming_flags() -> Iterator[None]:
    """The engine's errors name knobs. Here, each also gets its flag."""
    try:
        yield
    except SettingError as error:
        flags = [f"{knob} is {flag_of(knob)}" for knob in Knob if knob in str(error)]
        raise CommandError(f"{error} ({', '.join(flags)})" if flags else str(error)) from None


def _adapters(modules: Collection[str]) -> dict[str, str]:
    try:
        return sources_in(list(map(_adapter, modules)))
    except RequestError as error:
        raise CommandError(f"--lora-modules: {error}") from None


def _adapter(module: str) -> dict[str, str]:
    """vLLM takes JSON too."""
    name, _, path = module.partition("=")
    if module.lstrip().startswith("{"):
        try:
            name, path = itemgetter("name", "path")(json.loads(module))
        except (ValueError, KeyError):
            name = ""
    if not (name and path):
        raise CommandError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path, not {module!r}")
    return {"name": name, "model": path}


def _one_of(names: Collection[str], flag: str, name: str | None) -> str | None:
    if name is not None and name not in names:
        raise CommandError(
            f"{flag} takes {', '.join(names)}; for {name!r}, set `runtime: vllm` in a manifest"
        )
    return name


def _token_count(text: str | None) -> int | None:
    """As in vLLM, k is 1,000 and K is 1,024."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM]?)", text)
    scale = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    if not match or (tokens := int(float(match[1]) * scale[match[2]])) < 2:
        raise CommandError(f"--max-model-len must be at least 2, such as 4096 or 4K, not {text!r}")
    return tokens


def _starting_values(capacity: Capacity, speculation: Speculation | None) -> dict[Knob, float | None]:
    values = _knobs_from_environment(capacity)
    if not speculation:
        values.pop(Knob.SPECULATION, None)
    elif speculation.num_speculative_tokens is not None:
        values[Knob.SPECULATION] = speculation.num_speculative_tokens
    return values


def _knobs_from_environment(capacity: Capacity) -> dict[Knob, float | None]:
    """The operator passes promoted knobs this way, which keeps them out of the pod template.

    In a rollout they may be meant for a larger engine, and an old one that restarts must still serve.
    """
    try:
        given = json.loads(os.environ.get(KNOBS_VARIABLE, "{}"))
        return {
            Knob(name): min(value, capacity.ceiling(Knob(name)), capacity.max_num_batched_tokens)
            if isinstance(value, int)
            else value
            for name, value in given.items()
        }
    except (ValueError, AttributeError):
        raise CommandError(
            f"{KNOBS_VARIABLE} must be a JSON object with keys among {', '.join(Knob)}"
        ) from None
