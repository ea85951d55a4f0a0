import re

import pytest

from testkit.processes import ROOT


@pytest.mark.parametrize(
    ("folder", "others"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("testkit", "tests|benchmarks")]
)
def test_tests_and_benchmarks_share_only_the_kit(folder, others):
    importing = re.compile(rf"(?m)^\s*(from|import) ({others})\b")
    assert [path for path in (ROOT / folder).rglob("*.py") if importing.search(path.read_text())] == []
