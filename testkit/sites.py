"""One deployment under `setpoint up` or on the test control plane, behind the same few methods."""

import base64
import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from subprocess import PIPE

import psutil

from setpoint_operator.local.store import Store
from setpoint_operator.status import Status
from testkit.cluster.chart import NAMESPACE, installed
from testkit.engines.vllm import VLLM
from testkit.manifests import resource, write_manifest
from testkit.processes import SETPOINT, running, wait_for

NAME, READY_SECONDS = "demo", 900


class Site:
    def start(self, command, *arguments):
        """One of the commands that find a deployment by --state-dir or -n."""
        flags, variables = self.whereabouts
        line = list(map(str, [*SETPOINT, command, *arguments, *flags]))
        return subprocess.Popen(line, env=os.environ | variables, stdout=PIPE, stderr=PIPE, text=True)

    def run(self, command, *arguments):
        output, errors = (process := self.start(command, *arguments)).communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def wait_until_ready(self):
        """As of the latest spec, with no engine of an earlier one left."""

        def is_ready():
            ready = (status := self.status()).condition("Ready")
            assert not ready or ready.reason != "WorkloadFailing", f"{ready.message}\n{self.logs()}"
            return ready and ready.status == "True" and status.observed_generation == self.generation

        wait_for(is_ready, lambda: f"Ready: {self.status()}\n{self.logs()}", seconds=READY_SECONDS, every=0.5)


class Local(Site):
    cores_needed = 0

    def __init__(self, folder, stack, echo):
        self._folder, self._stack, self._echo = folder, stack, echo
        self._up, self._spec, self.generation = None, None, 0
        self.manifest, self.whereabouts = folder / "demo.yaml", (["--state-dir", folder], {})

    def apply(self, spec, *beside):
        path = self.manifest
        write_manifest(path.with_suffix(".draft"), NAME, beside, **spec).replace(path)
        self.generation, self._spec = self.generation + (spec != self._spec), spec
        if not self._up:
            arguments, env = ("up", path, "--state-dir", self._folder), {"SETPOINT_VLLM": str(VLLM)}
            self._up = self._stack.enter_context(running(*arguments, env=env, ready=False, echo=self._echo))
            self.url = self._up.url

    def status(self):
        assert self._up.process.poll() is None, self.logs()
        saved = Store(self._folder).load(NAME)
        return saved.status if saved else Status()

    @property
    def admin_token(self):
        return (self._folder / NAME / "admin-token").read_text()

    def engine_urls(self):
        return json.loads((self._folder / NAME / "gateway.json").read_text())["engines"]

    def engine_processes(self):
        pids = set()
        for child in psutil.Process(self._up.process.pid).children():
            with suppress(psutil.Error):
                pids |= (
                    {child.pid}
                    if {"serve", "setpoint_operator.local.group"} & set(child.cmdline())
                    else set()
                )
        return pids

    @contextmanager
    def without_operator(self):
        """Frozen, since `up` takes its engines with it when it dies."""
        self._up.process.send_signal(signal.SIGSTOP)
        yield
        self._up.process.send_signal(signal.SIGCONT)

    def logs(self):
        return self._up.log + "".join(log.read_text()[-3000:] for log in self._folder.glob(f"{NAME}/*.log"))


class OnCluster(Site):
    cores_needed = 1  # for the control plane: vLLM's steps stall when one of its cores is shared

    def __init__(self, cluster):
        self._cluster, self.logs = cluster, cluster.node.logs
        self.whereabouts = [NAME, "-n", NAMESPACE], {"KUBECONFIG": str(cluster.plane.kubeconfig)}

    def apply(self, spec, *beside):
        self._cluster.apply(*beside, resource(NAME, **spec))
        self.generation = self._cluster.resource(NAME)["metadata"]["generation"]

    def status(self):
        return Status.model_validate(self._cluster.status(NAME))

    @property
    def url(self):
        return self._cluster.gateway_url(NAME)

    @property
    def admin_token(self):
        return base64.b64decode(self._cluster.get("secrets", f"{NAME}-admin")["data"]["token"]).decode()

    def engine_urls(self):
        return [f"http://{pod.address}:8000" for pod in self._cluster.node.live(f"{NAME}-engine")]

    def engine_processes(self):
        return {pod.process.pid for pod in self._cluster.node.live(f"{NAME}-engine")}

    @contextmanager
    def without_operator(self):
        """Killed, with no chance to end its trial."""
        operator = self._cluster.node.pods[self._cluster.leader()]
        operator.is_held_down = True
        operator.process.kill()
        yield
        operator.is_held_down = False


@contextmanager
def site(kind, folder, *, echo=False):
    with ExitStack() as stack:
        yield (
            Local(folder, stack, echo)
            if kind == "local"
            else OnCluster(stack.enter_context(installed(folder)))
        )
