import subprocess
import sys

import pytest

from benchmarks.soak.faults import KINDS
from testkit.processes import ROOT


@pytest.mark.cluster
@pytest.mark.timeout(1500)
def test_each_kind_of_fault_once_breaks_no_invariant():
    command = [
        sys.executable,
        "-m",
        "benchmarks.soak",
        "--minutes=0",
        "--quick-twin",
        f"--faults={len(KINDS)}",
    ]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as soak:
        try:
            output, _ = soak.communicate()
        finally:
            soak.terminate()  # which, unlike a kill, lets it stop what it has started
    assert soak.returncode == 0, output
    assert all(f"1 {kind.__name__}" in output for kind in KINDS), output
