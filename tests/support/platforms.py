"""Several resources at once, under `setpoint up` or on the test control plane, behind the same methods."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import yaml

from setpoint_operator.local.store import Store
from setpoint_operator.status import Status
from testkit.cluster.chart import NAMESPACE
from testkit.engines.vllm import VLLM
from testkit.processes import SETPOINT, kill_tree, running, wait_for


class Platform:
    def until(self, probe, what):
        return wait_for(probe, lambda: f"{what}\n{self.logs()}", seconds=400, every=0.5)

    def condition(self, name, kind, truth="True", reason=None):
        """Waits for it, as of the latest spec."""

        def find():
            status = self.status(name)
            found = status.condition(kind)
            is_current = found and status.observed_generation == self.generation(name)
            return is_current and found.status == truth and reason in (None, found.reason) and found

        return wait_for(
            find,
            lambda: f"{name} {kind}={truth} {reason}: {self.status(name).conditions}\n{self.logs()}",
            seconds=400,
            every=0.5,
        )

    def setpoint(self, *arguments):
        command = [*SETPOINT, *arguments, *self.flags]
        return subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True)


class Local(Platform, ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.flags, self.variables = ["--state-dir", folder], {"SETPOINT_VLLM": str(VLLM)}
        self._folder, self._path, self._up, self._specs, self._said = (
            folder,
            folder / "all.yaml",
            None,
            {},
            "",
        )

    def apply(self, *documents):
        """They are all that there is."""
        self._path.with_suffix(".draft").write_text(yaml.safe_dump_all(documents))
        self._path.with_suffix(".draft").replace(self._path)
        for each in documents:
            if each["kind"] == "LLMDeployment":
                spec, generation = self._specs.get(name := each["metadata"]["name"], (None, 0))
                self._specs[name] = each["spec"], generation + (spec != each["spec"])
        if not self._up:
            self._start()

    def restart_operator(self):
        """It takes its engines and gateways with it."""
        kill_tree(self._up.process)
        self._said = self.events()
        self._start()

    def _start(self):
        self._up = self.enter_context(running("up", self._path, *self.flags, env=self.variables, ready=False))

    def url(self, _):
        return self._up.url

    def generation(self, name):
        return self._specs[name][1]

    def status(self, name):
        assert self._up.process.poll() is None, self.logs()
        saved = Store(self._folder).load(name)
        return saved.status if saved else Status()

    def engines(self, name):
        found = set()
        for child in psutil.Process(self._up.process.pid).children():
            with suppress(psutil.Error):
                found |= {child.pid for file in child.open_files() if f"/{name}/engine-" in file.path}
        return found

    def access_log(self):
        return _json_lines("".join(path.read_text() for path in self._folder.glob("*/gateway.log")))

    def events(self):
        return self._said + self._up.log

    def logs(self):
        return self._up.log[-4000:] + "".join(
            f"--- {log}\n{log.read_text()[-700:]}" for log in self._folder.glob("*/*.log")
        )


class OnCluster(Platform):
    def __init__(self, cluster):
        self.flags, self.variables = ["-n", NAMESPACE], {"KUBECONFIG": str(cluster.plane.kubeconfig)}
        self.restart_operator, self.logs = cluster.kill_operator, cluster.node.logs
        self._cluster, self._applied = cluster, set()

    def apply(self, *documents):
        names = {f"{each['kind']}/{each['metadata']['name']}" for each in documents}
        if documents:
            self._cluster.apply(*documents)
        for gone in self._applied - names:
            self._cluster.kubectl("delete", gone)
        self._applied = names

    def url(self, name):
        is_shared = f"LLMGateway/{name}" in self._applied
        return self._cluster.gateway_url(f"gateway.{name}" if is_shared else name)

    def generation(self, name):
        return self._cluster.resource(name)["metadata"]["generation"]

    def status(self, name):
        return Status.model_validate(self._cluster.status(name))

    def engines(self, name):
        return {pod.process.pid for pod in self._cluster.node.live(f"{name}-engine")}

    def access_log(self):
        pods = list(self._cluster.node.pods.items())
        return _json_lines("".join(pod.log for name, pod in pods if "-gateway-" in name))

    def events(self):
        return self._cluster.kubectl("get", "events").stdout


@contextmanager
def on_cluster(cluster):
    platform = OnCluster(cluster)
    try:
        yield platform
    finally:
        platform.apply()


def _json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]
