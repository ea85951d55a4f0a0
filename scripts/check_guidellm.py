"""Installs GuideLLM in an environment of its own, and runs it unmodified against `setpoint serve`."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from testkit.processes import REAL_MODEL, ROOT, running

ENVIRONMENT = ROOT / ".tools/guidellm"
REQUESTS, OUTPUT_TOKENS = 12, 16


def install() -> Path:
    python, guidellm = ENVIRONMENT / "bin/python", ENVIRONMENT / "bin/guidellm"
    if not guidellm.exists():
        venv.create(ENVIRONMENT, with_pip=True)
        subprocess.run([python, ROOT / "scripts/install_torch.py", ROOT / "constraints.txt"], check=True)
        pins = ["--constraint", ROOT / "constraints.txt", "guidellm==0.8.1"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *pins], check=True)
    return guidellm


def main() -> None:
    guidellm = install()
    with running("serve", REAL_MODEL) as engine, tempfile.TemporaryDirectory() as folder:
        for route in ("/v1/chat/completions", "/v1/completions"):
            options = {
                "backend": f"kind=openai_http,target={engine.url},request_format={route}",
                "profile": "kind=concurrent,streams=4",
                "constraint": f"kind=max_requests,count={REQUESTS}",
                "data": f"kind=synthetic_text,prompt_tokens=32,output_tokens={OUTPUT_TOKENS}",
                "output": "kind=json,path=report.json",
            }
            flags = [f"--{name}={value}" for name, value in options.items()]
            subprocess.run([guidellm, "run", "--disable-console", *flags], check=True, cwd=folder)
            metrics = json.loads(Path(folder, "report.json").read_text())["benchmarks"][0]["metrics"]
            totals, tokens = metrics["request_totals"], metrics["output_token_count"]["successful"]["mean"]
            print(f"{route}: {totals}, {tokens} tokens each", flush=True)
            if (totals["successful"], totals["errored"], tokens) != (REQUESTS, 0, OUTPUT_TOKENS):
                sys.exit(1)


if __name__ == "__main__":
    main()
