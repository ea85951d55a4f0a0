"""Installs agent SDKs in an environment of their own, and runs them unmodified against `setpoint up`."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from testkit.manifests import write_manifest
from testkit.processes import ROOT, running

NAME = "granite"  # openai-agents takes what stands before a slash for a provider
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ENVIRONMENT = ROOT / ".tools/agents"
SDKS = ["openai==3.76.1", "openai-agents==0.28.0", "langchain-openai==1.8.11"]
NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
}


def install() -> Path:
    if not (python := ENVIRONMENT / "bin/python").exists():
        venv.create(ENVIRONMENT, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *SDKS], check=True)
    return python


def main() -> int:
    python = install()
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_manifest(
            Path(folder, "agents.yaml"),
            "agents",
            model=MODEL,
            servedModelName=NAME,
            engine={"maxModelLen": 4096},
        )
        with running("up", manifest, "--state-dir", folder) as gateway:
            client = {"OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "none"}
            loops = [python, "-P", ROOT / "scripts/agent_loops.py", NAME]
            return subprocess.run(loops, env=os.environ | client | NO_TRACING).returncode


if __name__ == "__main__":
    sys.exit(main())
