"""Installs the CPU build of the pinned torch into this Python: install_torch.py CONSTRAINTS.

On Linux, the default build brings gigabytes of CUDA that the CPU engine never uses.
"""

import re
import subprocess
import sys
from pathlib import Path

TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(*arguments: str) -> int:
    return subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *arguments])


def main() -> int:
    (pin,) = re.findall(r"^torch==\S+", Path(sys.argv[1]).read_text(), re.MULTILINE)
    if sys.platform != "linux":
        return install(pin)
    # Asking for +cpu by name can never fall back to CUDA. A mirror or a wheel folder may already have it.
    known = subprocess.run(
        [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", f"{pin}+cpu"], capture_output=True
    )
    return install(f"{pin}+cpu", *(["--index-url", TORCH_CPU_INDEX] if known.returncode else []))


if __name__ == "__main__":
    sys.exit(main())
