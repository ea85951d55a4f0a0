"""`setpoint profile`."""

import argparse
import asyncio
import re
import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from setpoint_cli.options.traffic import check_writable
from setpoint_cli.support import CommandError, explained, require_runtime
from setpoint_cli.views.progress import progress_bar
from setpoint_engine.core.config import Runtime
from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE

if TYPE_CHECKING:
    from setpoint_operator.spec import Spec
    from setpoint_tuner.profiles import Profile


def profile(
    context: Context,
    model: Annotated[str, Argument(help="A Hugging Face id, or a folder. With --gpu, also a config.json.")],
    output: Annotated[Path, Option("--output", "-o", help="The profile to write.")],
    seconds: Annotated[
        int, Option(min=1, max=3600, help="How long to measure, once the model has loaded.")
    ] = 60,
    runtime: Annotated[Runtime, Option(help="Which engine to measure.")] = Runtime.SETPOINT,
    gpu: Annotated[
        str | None,
        Option(
            help="Estimate it for vLLM instead, with no hardware: a100, l40s, h100, h200, b200 or a file of"
            " rated figures. That takes --tensor-parallel-size, --quantization fp8 and --kv-cache-dtype fp8."
        ),
    ] = None,
    config: Annotated[
        str | None,
        Option(help="With --gpu: the model's config.json, where MODEL is gated or stored elsewhere."),
    ] = None,
) -> None:
    """Measure what a model's steps cost here, or estimate it for a GPU, for `plan`.

    To measure, leave the machine otherwise idle. Other flags, such as --dtype, go to `setpoint serve` or
    `vllm serve`.

    \b
    Examples:
      setpoint profile HuggingFaceTB/SmolLM2-135M-Instruct -o smol.json
      setpoint profile Qwen/Qwen3-0.6B -o qwen.json --quantization int8
      setpoint profile Qwen/Qwen3-8B -o qwen.json --runtime vllm --max-model-len 8192
      setpoint profile Qwen/Qwen3-32B -o qwen.json --gpu h100 --tensor-parallel-size 2
    """
    check_writable(output, model, config, gpu)
    if config and gpu is None:
        raise CommandError("--config is for an estimate, so give --gpu too")
    if gpu is not None:
        estimated = _estimate(model, config or model, gpu, context.args)
        _save(estimated, output)
        assert estimated.error
        print(
            f"Wrote {output}: an estimate for {estimated.hardware}. On real runs of this kind of model, half"
            f" of such estimates were within {estimated.error.median:.0%}."
        )
        return
    from setpoint_operator.manifest import ManifestError, parse_spec
    from setpoint_operator.spec.extra_args import owned_flag

    with explained(ManifestError):
        # The flag itself is passed on. This only keeps the runtime from setting the memory in its place.
        has_share = any(owned_flag(each) == "--gpu-memory-utilization" for each in context.args)
        engine = {"gpuMemoryUtilization": 1} if has_share else {}
        spec = parse_spec({"model": model, "runtime": runtime, "engine": engine})
    require_runtime(spec)
    from setpoint_tuner.load.client import BenchError
    from setpoint_tuner.offline.records import RecordsError

    with tempfile.TemporaryDirectory() as folder, explained(BenchError, RecordsError, OSError):
        measured, error = asyncio.run(_measure(spec, context.args, seconds, Path(folder) / "engine.log"))
    _save(measured, output)
    print(
        f"Wrote {output}: {measured.hardware}. It fits steps of up to {measured.largest_step} tokens and "
        f"{measured.most_decodes} sequences to within {error:.1%}."
    )


def _save(profile: "Profile", output: Path) -> None:
    from setpoint_tuner.profiles import save_profile

    with explained(OSError):
        if aside := save_profile(profile, output):
            print(f"{output} wasn't a profile that this version can read. It is kept as {aside.name}.")


def _estimate(model: str, config: str, gpu_name: str, flags: list[str]) -> "Profile":
    """The flags are vLLM's, which would otherwise be passed on to it."""
    from setpoint_tuner.estimating import EstimateError, Precision
    from setpoint_tuner.estimating.configs import read_architecture
    from setpoint_tuner.estimating.gpus import find_gpu
    from setpoint_tuner.estimating.profile import estimate, precision_of
    from setpoint_tuner.estimating.shard import Shard

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    parser.add_argument("--quantization", "-q", choices=[Precision.FP8.value, Precision.NVFP4.value])
    parser.add_argument("--kv-cache-dtype", default="auto")
    with explained(EstimateError, argparse.ArgumentError):
        given, others = parser.parse_known_args(flags)
        if others:
            raise CommandError(f"{others[0][:100]} has no meaning with --gpu; see `setpoint profile --help`")
        gpu, shape = find_gpu(gpu_name), read_architecture(config)
        weights = precision_of(shape, gpu, Precision(given.quantization) if given.quantization else None)
        shard = Shard(
            shape, gpu, given.tensor_parallel_size, weights, shape.cache_precision(given.kv_cache_dtype)
        )
        is_a_file = Path(model).is_file()
        return estimate(str(Path(model).absolute().parent) if is_a_file else model, shard)


async def _measure(spec: "Spec", flags: list[str], seconds: int, log: Path) -> tuple["Profile", float]:
    from setpoint_operator.local.child import Child
    from setpoint_operator.local.engines import with_runtime
    from setpoint_operator.runtimes import runtime_of
    from setpoint_tuner.load.client import Client
    from setpoint_tuner.load.run import open_session
    from setpoint_tuner.profiles.measuring import measure_profile

    token = secrets.token_urlsafe()
    runtime, program = runtime_of(spec), runtime_of(spec).local_program()
    engine = Child(
        "engine",
        lambda listening: [*program, *runtime.by_hand(spec.model, [*flags, *listening])],
        log,
        "127.0.0.1",
        None,
    )
    keys = dict.fromkeys((ADMIN_TOKEN_VARIABLE, "SETPOINT_API_KEY", "VLLM_API_KEY"), token)
    environment = with_runtime(spec, keys, log.parent)
    try:
        async with open_session(token, patience=3600) as session:
            with progress_bar("Loading and measuring", seconds) as advance:
                while not engine.ready:
                    engine.keep_running(environment)
                    if engine.problem:
                        raise CommandError(engine.problem)
                    await asyncio.sleep(0.2)
                    await engine.probe(session)
                client = await Client(session, engine.url).adapted()
                hardware = _hardware(log)
                measured, error = await measure_profile(client, spec.model, hardware, seconds, advance)
                return measured.model_copy(update={"on_cpu": " on the CPU." in hardware}), error
    finally:
        engine.close()


def _hardware(log: Path) -> str:
    from setpoint_engine.model.memory.host import cpu_name

    engine = re.search(r"Loaded .* in (\w+ on .*)\.", log.read_text(errors="replace"))
    return f"{cpu_name()}{f', {engine[1]}' if engine else ''}"
