import subprocess
import sys

import pytest

from benchmarks.gpu import rig, speeds
from testkit.processes import ROOT

pytestmark = pytest.mark.slow


def test_the_gpu_check_runs_whole_at_toy_size_on_only_what_it_may_need(tmp_path):
    for stray in ("testkit", "benchmarks"):  # which some wheels install
        (tmp_path / stray).mkdir()
        (tmp_path / stray / "__init__.py").touch()
    barred = ["pydantic", "safetensors", "tokenizers", "psutil", "fastapi", "huggingface_hub", "llguidance"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({[*barred, 'transformers', 'jinja2']}));"
        f"sys.path.append({str(tmp_path)!r});"
        "from benchmarks.gpu.__main__ import main; main()"
    )
    check = subprocess.run([sys.executable, "-c", script, "--toy"], cwd=ROOT, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    assert check.stdout.count("of memory bandwidth") == 3 and "tokens equal" in check.stdout
    assert "of torch's speed" in check.stdout and "MISS streams over http: NOT MEASURED" in check.stdout


def test_the_gpu_check_times_its_peer():
    assert "times Transformers'" in speeds.throughput(rig.ToyDevice(), rig.TOY)[0]


def test_the_gpu_check_times_streams_over_http():
    assert "for 2 streams with penalties and top-p" in speeds.streams_over_http(rig.ToyDevice(), rig.TOY)[0]
