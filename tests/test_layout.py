import ast
import pkgutil
import re

import pytest

from testkit.processes import ROOT


@pytest.mark.parametrize(
    ("folder", "others"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("testkit", "tests|benchmarks")]
)
def test_tests_and_benchmarks_share_only_the_kit(folder, others):
    importing = re.compile(rf"(?m)^\s*(from|import) ({others})\b")
    assert [path for path in (ROOT / folder).rglob("*.py") if importing.search(path.read_text())] == []


@pytest.mark.parametrize("folder", ["benchmarks", "scripts"])
def test_programs_that_no_test_runs_import_only_what_the_project_has(folder):
    ours = re.compile(r"(setpoint_(?!vllm)\w+|testkit|tests)\b")  # the plugin needs vLLM
    missing = []
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and ours.match(node.module):
                for each in node.names:
                    try:
                        pkgutil.resolve_name(f"{node.module}.{each.name}")
                    except (ImportError, AttributeError) as error:
                        missing.append(f"{path}: {error}")
    assert missing == []
