"""Installs a wheel, and then the checkout's git URL, each in a new environment, and runs `setpoint up`."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from testkit.engines.serving import Http
from testkit.processes import REAL_MODEL, ROOT, running


def check(requirement: str, folder: Path) -> None:
    venv.create(folder / "env", with_pip=True)
    python, setpoint = folder / "env/bin/python", folder / "env/bin/setpoint"
    subprocess.run([python, ROOT / "scripts/install_torch.py", ROOT / "constraints.txt"], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", requirement], check=True, cwd=folder
    )
    with running("up", ROOT / "examples/chat.yaml", command=[setpoint], cwd=folder) as up:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = Http(up.url).openai.chat.completions.create(
            model=REAL_MODEL, messages=question, temperature=0
        )
    (log,) = folder.glob(".setpoint/chat/engine-*.log")
    if "Paris" not in (answer.choices[0].message.content or "") or "Kernels: cpu" not in log.read_text():
        sys.exit(f"{requirement} answered {answer}, and logged:\n{log.read_text()}")
    print(f"ok: {requirement}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, stdout=subprocess.DEVNULL
        )
        (wheel,) = folder.glob("*.whl")
        check(f"{wheel}[engine]", folder / "wheel")
        check(f"setpoint[engine] @ git+file://localhost{ROOT}", folder / "git")  # older pips need a host


if __name__ == "__main__":
    main()
