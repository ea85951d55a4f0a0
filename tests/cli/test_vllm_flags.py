import pytest

from setpoint_cli.options.vllm_flags import translate
from setpoint_cli.support import CommandError
from tests.support.docs import parse_setpoint


@pytest.mark.parametrize(
    ("theirs", "ours", "notes"),
    [
        ("m -tp 2 --max_num_seqs=8", "m --tensor-parallel-size 2 --max-num-seqs=8", 0),
        ("--served-model-name a_1 b --model=org/my_model", "org/my_model --served-model-name a_1 b", 0),
        ("--trust-remote-code m -pp 1 --kv-cache-dtype=auto --max-model-len -1", "m", 4),
        ("m --api-key --a_key", "m --api-key --a_key", 0),
        ("--api-key key m", "--api-key key m", 0),
        # As the operator writes them: a user's text is never read as a flag.
        ("--revision=--seed -- --enable_lora", "--revision=--seed -- --enable_lora", 0),
    ],
)
def test_a_command_line_is_translated(theirs, ours, notes):
    arguments, said = translate(theirs.split())
    assert (arguments, len(said)) == (ours.split(), notes)


def test_all_that_we_lack_is_refused_at_once_and_no_key_is_shown():
    flags = "m --cpu_offload_gb 1 -dp 2 -q fp8 --hf-overrides.rope_theta 1 --api-key hush1 hush2 --port 1"
    with pytest.raises(CommandError) as error:
        translate(flags.split())
    advice = ("stay on the device", "spec.replicas", "only int8", "serve a folder", "spec.tenants")
    for line, words in zip(str(error.value).splitlines(), advice, strict=True):
        assert words in line and "hush" not in line


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("m --max-num-batched-token=8192", "max_num_batched_tokens", 8192),
        ("m --gpu_memory 0.5", "gpu_memory_utilization", 0.5),
        ("m --no-enable-prefix", "enable_prefix_caching", False),
        ("m --api --a_key", "api_key", "--a_key"),
        ("--trust-remote m", "model", "m"),
        ("m --long-prefill-token-threshold 0", "chunk_size", 0),
        ("m --num-speculative-tokens 0", "num_speculative_tokens", 0),
        (
            "-sc.method ngram --speculative-config.prompt_lookup_max=3 m",
            "speculative_config",
            '{"method": "ngram", "prompt_lookup_max": 3}',
        ),
        ("--uvicorn-log-level warning m", "model", "m"),
        ("m --uvicorn-log-level=warning --max-log-len 100 --port 1", "port", 1),
    ],
)
def test_serve_takes_prefixes_and_logging_flags(flags, name, value):
    parsed = parse_setpoint(["serve", *flags.split()])
    assert (parsed[name], parsed["model"]) == (value, "m")


def test_a_quantized_checkpoints_format_needs_no_flag():
    arguments, (note,) = translate(["-q", "awq_marlin", "m"])
    assert (arguments, "config.json says" in note) == (["m"], True)


def test_an_agents_command_line_with_adapters_carries_over():
    flags = "--enable-lora --max-loras 4 --enable-auto-tool-choice --tool-call-parser hermes"
    modules = ["a=org/a", '{"name": "b", "path": "/b"}']
    parsed = parse_setpoint(["serve", *flags.split(), "--lora-modules", *modules, "m"])
    assert (list(parsed["lora_modules"]), parsed["tool_call_parser"], parsed["model"]) == (
        modules,
        "hermes",
        "m",
    )


def test_every_unmatched_flag_is_named_together():
    flags = "m --async-scheduling --max-num 4 --cpu-offload-gb 1 --max-num-sequs=hush -O3 --port 1"
    with pytest.raises(CommandError) as error:
        parse_setpoint(["serve", *flags.split()])
    expected = (
        ("--async-scheduling isn't a flag here", "`runtime: vllm`"),
        ("--max-num could be --max-num-batched-tokens or --max-num-seqs",),
        ("--cpu-offload-gb has no match", "`runtime: vllm`"),
        ("--max-num-sequs", "did you mean --max-num-seqs?"),
        ("-O3",),
    )
    for line, parts in zip(str(error.value).splitlines(), expected, strict=True):
        assert all(part in line for part in parts) and "hush" not in line
