"""A reader's terminal, in which the docs' commands run in order.

A tiny checkpoint stands in for the model, a free port for 8000, and the suite's control plane for a cluster.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from testkit.cluster.control_plane import TOOLS, control_plane
from testkit.cluster.process_node import running_node
from testkit.processes import REAL_MODEL, ROOT, kill_tree, running
from testkit.scenarios.models import CONFIGS
from tests.support.docs import programs_in

# The last of a repeated flag counts. These keep long work short, and make an HTTP error a failure.
ADDED_FLAGS = {
    "setpoint bench": "--requests 2 --minutes 0.1",
    "setpoint profile": "--seconds 3",
    "setpoint plan": "--settings 10",
    "curl": "--fail-with-body --silent --show-error --noproxy '*'",
}


class Terminal(ExitStack):
    def __init__(self, folder, model):
        super().__init__()
        self.folder, self.model, self.address = folder, model, None
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("SETPOINT_")}
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), str(TOOLS), os.environ["PATH"]])
        self.env |= {"REGISTRY": "registry.example", "KUBECONFIG": os.devnull}
        self.env |= {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        self.env["KUBECACHEDIR"] = str(folder / "cache")
        self._plane = None
        (folder / "charts").symlink_to(ROOT / "charts")
        (folder / "Qwen/Qwen3-32B").mkdir(parents=True)  # so that the hub isn't asked
        (folder / "Qwen/Qwen3-32B/config.json").write_text(json.dumps(CONFIGS["qwen3-32b"]))
        for example in shutil.copytree(ROOT / "examples", folder / "examples").rglob("*.yaml"):
            example.write_text(example.read_text().replace(REAL_MODEL, model))
        rows = (f"{index / 5},{20 + index % 50},{5 + index % 20}\n" for index in range(100))
        (folder / "requests.csv").write_text("time,prompt_tokens,output_tokens\n" + "".join(rows))

    def run(self, command):
        """Returns what it printed, or None if it goes on running or only sets things up."""
        command = command.replace(REAL_MODEL, self.model).removesuffix(" &")
        match programs_in(command)[0]:
            case ["export", assignment]:
                self.env.update([assignment.split("=")])
            case ["setpoint", "up" | "serve", *_] as words:
                server = self.enter_context(running(*words[1:], cwd=self.folder, env=self.env))
                self.address = server.url.removeprefix("http://")
            case ["kubectl", "port-forward", service, port]:  # that needs a kubelet
                self.address = self._pod_behind(service.removeprefix("service/"), int(port))
            case _:
                return self._in_shell(command)
        return None

    def _in_shell(self, command):
        if re.match("(helm|kubectl) ", command) and not self._plane:
            (self.folder / "cluster").mkdir()
            self._plane = self.enter_context(control_plane(self.folder / "cluster"))
            self.enter_context(running_node(self._plane))
            self.env["KUBECONFIG"] = str(self._plane.kubeconfig)
        if (
            re.match("curl|setpoint (bench|status|report|export)", command)
            and not self.address
            and not self._plane
        ):
            self.run("setpoint up examples/chat.yaml")
        command = re.sub(r"(localhost|127\.0\.0\.1):8000", str(self.address), command)
        command += "".join(f" {flags}" for start, flags in ADDED_FLAGS.items() if command.startswith(start))
        shell = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            env=self.env | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with shell:
            try:
                output = shell.stdout.readline() if "--watch" in command else shell.communicate()[0]
                is_well = output.startswith("Name") if "--watch" in command else shell.returncode == 0
            finally:
                kill_tree(shell)
        assert is_well, f"{command}\n{output}"
        return output

    def _pod_behind(self, service, port):
        spec = self._plane.get(f"/api/v1/namespaces/default/services/{service}")["spec"]
        assert port in [each["port"] for each in spec["ports"]]
        labels = ",".join(map("=".join, spec["selector"].items()))
        pod, *_ = self._plane.get(f"/api/v1/namespaces/default/pods?labelSelector={labels}")["items"]
        return f"{pod['status']['podIP']}:{pod['spec']['containers'][0]['ports'][0]['containerPort']}"
