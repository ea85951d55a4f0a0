"""Sends a request through `setpoint up`, and reads its trace back from a real OTLP receiver.

The receiver is Arize Phoenix, in an environment of its own, on loopback and with its telemetry off.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.serving import Http
from testkit.engines.vllm import VLLM, vllm_spec
from testkit.manifests import write_manifest
from testkit.processes import REAL_MODEL, ROOT, free_port, kill_tree, running, status_of, wait_for

# It imports a name that later releases of the SDK lack.
PHOENIX = "arize-phoenix==20.26.1", "opentelemetry-sdk==1.45.0", "opentelemetry-exporter-otlp==1.45.0"
ENVIRONMENT = ROOT / ".tools/phoenix"
# Its gRPC port would listen on every address, and has no setting.
WITHOUT_GRPC = """
from phoenix.server.grpc_server import GrpcServer
GrpcServer._disabled = property(lambda _: True, lambda *_: None)
from phoenix.server.main import main
main()
"""


@contextmanager
def phoenix(folder):
    if not (program := ENVIRONMENT / "bin/phoenix").exists():
        subprocess.check_call([sys.executable, "-m", "venv", ENVIRONMENT])
        subprocess.check_call([ENVIRONMENT / "bin/pip", "install", "--quiet", *PHOENIX])
    port, log = free_port(), folder / "phoenix.log"
    settings = {"HOST": "127.0.0.1", "PORT": port, "WORKING_DIR": folder}
    settings |= {"TELEMETRY_ENABLED": "false", "ALLOW_EXTERNAL_RESOURCES": "false"}
    env = {"PATH": os.defpath, "HOME": str(folder)} | {
        f"PHOENIX_{name}": str(each) for name, each in settings.items()
    }
    with log.open("w") as output:
        process = subprocess.Popen(
            [program.with_name("python"), "-c", WITHOUT_GRPC, "serve"], env=env, stdout=output, stderr=output
        )
    try:
        url = f"http://127.0.0.1:{port}"
        wait_for(
            lambda: process.poll() or status_of(f"{url}/healthz") == 200, log.read_text, seconds=300, every=1
        )
        assert process.poll() is None, log.read_text()
        yield Http(url)
    finally:
        kill_tree(process)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["setpoint", "vllm"], default="setpoint")
    is_vllm = parser.parse_args().runtime == "vllm"
    trace, caller = secrets.token_hex(16), secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as name, phoenix(folder := Path(name)) as receiver:
        spec = (
            vllm_spec(REAL_MODEL, maxModelLen=512)
            if is_vllm
            else {"model": str(write_checkpoint(folder / "model"))}
        )
        manifest = write_manifest(folder / "chat.yaml", **spec, servedModelName="chat")
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "SETPOINT_VLLM": str(VLLM)}
        with running("up", manifest, "--state-dir", folder, env=env) as up:
            body = {"prompt": "A secret prompt", "max_tokens": 5, "ignore_eos": True, "stream": True}
            headers = {"traceparent": f"00-{trace}-{caller}-01"}
            assert Http(up.url).call("POST", "/v1/completions", body, headers=headers).status == 200

            def received():
                spans = (receiver.call("GET", "/v1/projects/default/spans").json or {}).get("data", [])
                return spans if len(spans) >= 3 else None

            spans = wait_for(received, "three spans", every=1)
    for span in spans:
        print(span["context"]["span_id"], "under", span["parent_id"], span["name"], span["attributes"])
    (gateways,) = (span for span in spans if span["parent_id"] == caller)
    below = sorted(
        span["name"].split()[0] for span in spans if span["parent_id"] == gateways["context"]["span_id"]
    )
    assert {span["context"]["trace_id"] for span in spans} == {trace} and below == [
        "queue",
        "text_completion",
    ]
    assert gateways["attributes"]["gen_ai.usage.output_tokens"] == 5 and "secret" not in str(spans)
    print("One connected trace: the caller, the gateway, and under it the queue and the engine.")


if __name__ == "__main__":
    main()
