"""One deployment on each back end, behind the same few methods."""

import base64
import json
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import yaml

from benchmarks.soak.disk import fillable
from benchmarks.soak.load import MODEL, TENANTS, key_of
from testkit.cluster import theirs
from testkit.cluster.chart import NAMESPACE, installed
from testkit.engines.agents import write_agent
from testkit.engines.checkpoints import write_adapter
from testkit.engines.valkey import valkey
from testkit.manifests import gateway, resource, secret, tenant
from testkit.processes import SETPOINT, free_port, kill_tree, wait_for

NAME, FRONT = "soak", "front"
_ROLES = {"serve": "engine", "gateway": "gateway", "check": "check"}  # by command
_SECRETS = [secret(f"{name}-key", token=key_of(name)) for name in TENANTS]


def write_model(folder):
    """A tiny random model that can call tools, with an adapter beside it."""
    model = write_agent(
        folder / "model", "hermes", hidden_size=256, intermediate_size=1024, num_hidden_layers=4
    )
    write_adapter(f"{model}-adapter", model)
    return model


def documents(spec, weight, **of_gateway):
    """`weight` is the first tenant's."""
    first, *others = (tenant(name) | settings for name, settings in TENANTS.items())
    front = gateway(FRONT, tenants=[first | {"weight": weight}, *others], **of_gateway)
    return [resource(NAME, **spec), front, *_SECRETS]


def first_spec(model):
    """The target is shorter than an answer: waiting for one misses it, and joining a batch mostly doesn't."""
    # A small search costs little CPU, and drafts stay on.
    pinned = {"maxNumBatchedTokens": 64, "chunkSize": 64, "numSpeculativeTokens": 2}
    bounds = {knob: {"min": value, "max": value} for knob, value in pinned.items()}
    return {
        "model": str(model),
        "servedModelName": MODEL,
        "replicas": 2,
        "slo": {"timeToFirstToken": "75ms"},
        "engine": pinned | {"maxNumSeqs": 1, "maxModelLen": 1024, "speculative": {"method": "ngram"}},
        "tuning": {"bounds": bounds | {"maxNumSeqs": {"max": 8}}},
        # With shedding, a busy machine would fail requests that no fault touched.
        "gateway": {"ref": FRONT, "shedding": "Never"},
        "resources": {"limits": {"cpu": 1, "memory": "1Gi"}},
    }


@dataclass(frozen=True)
class Member:
    role: str
    process: psutil.Process
    url: str | None


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Local:
    """`setpoint up` is the operator here."""

    name = "local"

    def __init__(self, folder, disk):
        self.disk, self._port = disk, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.flags, self.variables = [f"--state-dir={disk.folder}"], {}
        self._manifest, self._log, self.up = folder / "soak.yaml", folder / "up.log", None

    def apply(self, spec, weight):
        draft = self._manifest.with_suffix(".draft")
        draft.write_text(yaml.safe_dump_all(documents(spec, weight)))
        draft.replace(self._manifest)
        self._spec = spec
        if not self.up:
            self.start()

    def start(self):
        command = [*SETPOINT, "up", self._manifest, f"--port={self._port}", f"--state-dir={self.disk.folder}"]
        with self._log.open("a") as log:
            self.up = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def resource(self):
        return json.loads((self.disk.folder / NAME / "state.json").read_bytes())["resource"]

    def has_seen_spec(self, saved):
        return saved["spec"] == self._spec

    def token(self):
        return (self.disk.folder / NAME / "admin-token").read_text()

    def members(self):
        members = []
        with suppress(psutil.NoSuchProcess):
            members.append(Member("operator", psutil.Process(self.up.pid), None))
            for child in members[0].process.children():
                with suppress(psutil.NoSuchProcess):
                    words = child.cmdline()
                    ports = [each.removeprefix("--port=") for each in words if each.startswith("--port=")]
                    # Between its fork and its exec, a child still has `up`'s words, and so no role.
                    roles = [_ROLES[word] for word in words if word in _ROLES]
                    if ports and roles:
                        members.append(Member(roles[0], child, f"http://127.0.0.1:{ports[0]}"))
        return members

    def stop(self):
        self.up.terminate()
        wait_for(lambda: self.up.poll() is not None, "`setpoint up` to stop")


class Kube:
    name = "cluster"

    def __init__(self, cluster, store):
        self.cluster, self.store, self._token = cluster, store, None
        self.flags, self.variables = ["-n", NAMESPACE], {"KUBECONFIG": str(cluster.plane.kubeconfig)}

    @property
    def url(self):
        pods = [
            pod for name, pod in list(self.cluster.node.pods.items()) if name.startswith(f"{FRONT}-gateway")
        ]
        return f"http://{pods[-1].address}:8000" if pods else None

    def apply(self, spec, weight):
        store = {"urlSecretRef": {"name": "valkey", "key": "url"}}
        self.cluster.apply(secret("valkey", url=self.store.url), *documents(spec, weight, store=store))

    def resource(self):
        return self.cluster.resource(NAME)

    def has_seen_spec(self, saved):
        return saved["status"]["observedGeneration"] == saved["metadata"]["generation"]

    def token(self):
        self._token = self._token or self.cluster.get("secrets", f"{NAME}-admin")["data"]["token"]
        return base64.b64decode(self._token).decode()

    def members(self):
        members = []
        for pod in self.cluster.node.live(""):
            with suppress(psutil.NoSuchProcess, AttributeError):  # the node has just seen it exit
                url = f"http://{pod.address}:{pod.container['ports'][0]['containerPort']}"
                members.append(Member(pod.container["name"], psutil.Process(pod.process.pid), url))
        return [each for each in members if is_alive(each.process) and each.role != theirs.CONTAINER]

    def stop(self):
        self.cluster.kubectl("delete", f"llm/{NAME}", f"llmgw/{FRONT}")
        self.cluster.helm("uninstall")
        wait_for(lambda: not self.members(), "the pods to stop", seconds=120, every=0.5)


@contextmanager
def local(folder, *, may_mount):
    with fillable(folder / "state", may_mount=may_mount) as disk:
        site = Local(folder, disk)
        try:
            yield site
        finally:
            if site.up:
                kill_tree(site.up)


@contextmanager
def kube(folder):
    with installed(folder) as cluster, valkey(folder) as store:
        yield Kube(cluster, store)
