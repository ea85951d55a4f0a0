"""Each command in an `sh` block is run, or is listed here with the reason and checked as far as it can be."""

import argparse
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from testkit.cluster.control_plane import TOOLS
from testkit.processes import ROOT
from tests.support.docs import PAGES, SUBCOMMANDS, commands_in, parse_setpoint, programs_in
from tests.support.terminal import Terminal

_NEEDS_A_PROBE = "setpoint (probe|save .*--cheapest)"
_NEEDS_A_VLLM = "setpoint (attach -- |up examples/attached)|kubectl .*(setpoint-attach|llmtuners)"
RUN = f"(?!{_NEEDS_A_PROBE}|{_NEEDS_A_VLLM})(setpoint|curl|export|kubectl|kustomize|helm upgrade --install) "
NOT_RUN = {
    "make (demo|test|install)": "installs packages, and then takes minutes or runs this suite",
    "make speed": "takes most of an hour on an idle machine, and builds its peers",
    "make soak": "takes half an hour; `make test-slow` runs a short one",
    "SETPOINT_TEST_KUBECONFIG=": "needs a cluster of the reader's own",
    "python -m benchmarks": "takes minutes on an idle machine, and may need files that we don't ship",
    "make gpu-check|python -m venv .venv-gpu|.venv-gpu/": "needs a GPU, and torch's CUDA build",
    "TRITON_INTERPRET=1 make gpu-check": "the kernels' tests already run it",
    _NEEDS_A_PROBE: "needs traffic to copy; tests/e2e/test_probes.py runs it",
    _NEEDS_A_VLLM: "needs a vLLM of the reader's own; `python -m benchmarks.tuning.attached` runs it",
    "make (images|kind)": "needs a container engine; tests/docs/test_installing.py runs it on stand-ins",
    "helm upgrade setpoint": "its objects need the Prometheus Operator",
}


def is_listed(command):
    return any(re.match(pattern, command) for pattern in NOT_RUN)


def runnable(page):
    return [command for command in page.commands if re.match(RUN, command)]


def case(page):
    needs_tools = any(re.match("kubectl|kustomize|helm", command) for command in runnable(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.cluster] * needs_tools)


def test_every_command_is_run_or_listed():
    commands = [command for page in PAGES for command in page.commands]
    assert [command for command in commands if bool(re.match(RUN, command)) == is_listed(command)] == []
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, each) for each in commands)] == []


@pytest.mark.parametrize("page", [case(page) for page in PAGES if runnable(page)])
@pytest.mark.slow
def test_a_pages_commands_run_in_order(page, tmp_path, tiny_model):
    with Terminal(tmp_path, tiny_model) as terminal:
        for command in runnable(page):
            output = terminal.run(command)
            print(f"$ {command}\n{output or ''}")
            assert output != ""
            if command.startswith("setpoint bench"):
                assert "none failed" in output


class ParsedError(Exception):
    """Stops a benchmark as soon as it has read its arguments."""


def check_module(module, arguments, monkeypatch):
    spec = find_spec(module)
    spec = find_spec(f"{module}.__main__") if spec.submodule_search_locations else spec
    if not arguments and "parse_args(" not in Path(spec.origin).read_text():
        return

    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        raise ParsedError(parse(parser, arguments))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.delitem(sys.modules, spec.name, raising=False)
    with pytest.raises(ParsedError):
        runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=[pytest.mark.cluster] * command.startswith("helm"))
        for command in dict.fromkeys(command for page in PAGES for command in page.commands)
        if is_listed(command)
    ],
)
def test_a_command_that_is_not_run_is_well_formed(command, monkeypatch):
    for words in programs_in(command):
        match words:
            case ["make", target, *_]:
                assert re.search(f"(?m)^{target}:", (ROOT / "Makefile").read_text())
            case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):
                check_module(module, arguments, monkeypatch)
            case [".venv-gpu/bin/setpoint" | "setpoint", *arguments]:
                assert parse_setpoint(arguments)
            case [".venv-gpu/bin/pip", "install", requirement]:
                assert f"\n{requirement.strip('.[]')} = [" in (ROOT / "pyproject.toml").read_text()
            case ["kubectl", verb, *_]:
                assert verb in ("apply", "get")
            case ["helm", "upgrade", *arguments]:
                arguments.remove("--reuse-values")
                objects = subprocess.check_output(
                    [TOOLS / "helm", "template", "--is-upgrade", *arguments], cwd=ROOT
                )
                assert b"kind: PodMonitor" in objects
            case _:
                assert words in (["python", "-m", "venv", ".venv-gpu"], [".", ".venv/bin/activate"])


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_help_has_examples_that_parse(name):
    examples = commands_in(SUBCOMMANDS[name].help.partition("Examples:")[2])
    assert examples
    for example in examples:
        program, *arguments = programs_in(example)[-1]
        assert (program, arguments[0]) == ("setpoint", name) and parse_setpoint(arguments)
        assert all((ROOT / path).exists() for path in re.findall(r"examples/\S+", example))
