"""Downloads, from a stand-in hub on loopback that can be private, gated or down."""

import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from testkit.processes import SETPOINT, running

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny_model, tmp_path):
    requested = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested.append(self.path)
            _, _, repository, _, revision, name = [*self.path.split("/", 5), *[""] * 5][:6]
            file = Path(tiny_model, name)
            if repository != "gated":
                return self.refuse(404, "RepoNotFound")
            if self.headers["Authorization"] != "Bearer hf_secret":
                return self.refuse(401, "GatedRepo")
            if revision not in ("v1", COMMIT):
                return self.refuse(404, "RevisionNotFound")
            if not file.is_file():
                # The hub names the error. A mirror may not.
                return self.refuse(404, "EntryNotFound" if name.endswith("index.json") else "")
            content = file.read_bytes()
            self.reply(200, {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)})
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def refuse(self, status, code):
            self.reply(status, {"X-Error-Code": code, "Content-Length": 0})

        def reply(self, status, headers):
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": COMMIT}).items():
                self.send_header(name, str(value))
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}, requested
        server.shutdown()


def test_a_gated_model_loads_with_its_token_at_a_pinned_revision(hub):
    env, requested = hub
    with running("serve", "org/gated", "--revision", "v1", env=env | {"HF_TOKEN": "hf_secret"}) as engine:
        assert "hf_secret" not in engine.log
    assert f"/org/gated/resolve/{COMMIT}/model.safetensors" in requested
    assert not [path for path in requested if path.endswith((".bin", ".py"))]


@pytest.mark.parametrize(
    ("model", "token", "message"),
    [
        ("org/gated", "", "set HF_TOKEN"),
        ("org/gated", "hf_secret", "no revision"),
        ("org/typo", "", "doesn't exist"),
    ],
)
@pytest.mark.slow
def test_a_model_that_the_hub_refuses_gets_one_clear_message(hub, model, token, message):
    env = os.environ | hub[0] | {"HF_TOKEN": token}
    result = subprocess.run(
        [*SETPOINT, "serve", model, "--port", "0"], env=env, capture_output=True, text=True
    )
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
