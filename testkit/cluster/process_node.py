"""Stands in for a kubelet: runs each bound Pod's own command as a process, at its own loopback address.

With no network to give a Pod, 0.0.0.0 in its arguments becomes its address. An image that the node
wasn't given stands for this checkout.
"""

import base64
import os
import re
import subprocess
import time
import urllib.error
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.client import HTTPException
from itertools import count

import psutil

from testkit.background import in_background
from testkit.cluster.containers import Installation
from testkit.processes import kill_tree, status_of

NAME = "test-node"
REFRESH_SECONDS = 2
GPU = "example.com/gpu"  # scheduled as NVIDIA's are, but its engine stays on the CPU
_HOSTS = count()  # shared, since one process may run two nodes


class MissingError(Exception):
    pass


def register_node(plane, name=NAME, **room):
    room = {"cpu": "64", "memory": "256Gi", "pods": "100", "ephemeral-storage": "1Ti"} | room
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    plane.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
    plane.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})


def addresses():
    """From a subnet of its own, so that two test runs on one machine don't meet."""
    return (f"127.{1 + os.getpid() % 90}.{host // 250}.{2 + host % 250}" for host in _HOSTS)


class Pod:
    def __init__(self, plane, manifest, address, images):
        self.plane, self.manifest, self.address, self.images = plane, manifest, address, images
        self.name, namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        self.api = f"/api/v1/namespaces/{namespace}"
        (self.container,) = manifest["spec"]["containers"]
        self.to_run = [*manifest["spec"].get("initContainers", []), self.container]
        self.folder = plane.folder / "pods" / self.name
        self.folder.mkdir(parents=True)
        (self.folder / "log").touch()
        self.process, self.restarts, self.last_exit, self.next_start, self.reported = None, 0, None, 0, None
        self.waiting, self.next_refresh, self.is_stopping, self.is_held_down = None, 0, False, False

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def is_ready(self):
        return bool(self.reported) and self.reported["conditions"][0]["status"] == "True"

    @property
    def image(self):
        return self.images[self.to_run[0]["image"]]

    @property
    def main_process(self):
        return self.image.main_process(self.process)

    def sync(self):
        if self.process and self.process.poll() == 0 and len(self.to_run) > 1:
            self.process, self.last_exit, self.to_run = None, None, self.to_run[1:]
        elif self.process and self.process.poll() is not None:
            self.last_exit = {"exitCode": abs(self.process.returncode), "message": self.log[-2048:]}
            self.last_exit["finishedAt"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            self.process, self.next_start = None, time.monotonic() + min(30, 2 * 4**self.restarts)
            self.restarts, self.waiting = self.restarts + 1, {"reason": "CrashLoopBackOff"}
        try:
            if time.monotonic() >= self.next_refresh:
                self.fill_volumes()
            if not (self.process or self.is_held_down) and time.monotonic() >= self.next_start:
                self.start(self.to_run[0])
        except MissingError as error:
            self.waiting = {"reason": "CreateContainerConfigError", "message": str(error)}
        self.report()

    def start(self, container):
        def local(text):
            text = self.image.locate(text, self.mounts(container))
            return text.replace("0.0.0.0", self.address).replace("$$", "$")

        env = {}
        for source in container.get("envFrom", []):
            env |= self.entries("secret", source["secretRef"]["name"])
        for each in container.get("env", []):
            env[each["name"]] = local(each["value"]) if "value" in each else self.value_of(each["valueFrom"])
        expanded = (
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1] or "", m[0]), each)
            for each in container["args"]
        )
        command, env = self.image.launch(self, container, list(map(local, expanded)), env)
        with (self.folder / "log").open("a") as log:
            # Linux shares CPU out by session, which is the nearest thing here to a container's own share.
            self.process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, cwd=self.folder, start_new_session=True
            )

    def mounts(self, container):
        return {each["mountPath"]: self.volume(each["name"]) for each in container.get("volumeMounts", [])}

    def volume(self, name):
        volume = next(each for each in self.manifest["spec"]["volumes"] if each["name"] == name)
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self.plane.folder / "claims" / claim if claim else self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def fill_volumes(self):
        for volume in self.manifest["spec"].get("volumes", []):
            entries = {}
            if secret := volume.get("secret"):
                with suppress(MissingError if secret.get("optional") else ()):
                    entries = self.entries("secret", secret["secretName"], as_text=False)
            if "configMap" in volume:
                entries = self.entries("configmap", volume["configMap"]["name"])
            for name, text in entries.items():
                draft = self.volume(volume["name"]) / "..draft"
                draft.write_bytes(text if isinstance(text, bytes) else text.encode())
                draft.replace(draft.with_name(name))
        self.next_refresh = time.monotonic() + REFRESH_SECONDS

    def entries(self, kind, name, *, as_text=True):
        try:
            found = self.plane.get(f"{self.api}/{kind}s/{name}")
        except urllib.error.HTTPError as error:
            raise MissingError(f'{kind} "{name}" not found') if error.code == 404 else error from None
        if kind == "secret":
            entries = {key: base64.b64decode(text) for key, text in found["data"].items()}
            return {key: each.decode() if as_text else each for key, each in entries.items()}
        return found["data"] | {
            key: base64.b64decode(text) for key, text in found.get("binaryData", {}).items()
        }

    def value_of(self, value_from):
        ((kind, source),) = value_from.items()
        if kind == "fieldRef":
            return self.manifest["metadata"][source["fieldPath"].removeprefix("metadata.")]
        return self.entries(kind.removesuffix("KeyRef").lower(), source["name"])[source["key"]]

    def token(self):
        if self.manifest["spec"].get("automountServiceAccountToken") is False:
            return None
        path = f"{self.api}/serviceaccounts/{self.manifest['spec']['serviceAccountName']}/token"
        return self.plane.call("POST", path, {"spec": {}})["status"]["token"]

    def report(self):
        running, probe = (
            self.to_run[0],
            self.container.get("readinessProbe") or self.container.get("startupProbe"),
        )
        url = probe and "http://{}:{port}{path}".format(self.address, **probe["httpGet"])
        ready = bool(self.process) and (not url or status_of(url) == 200)
        state = {"running": {}} if self.process else {"waiting": self.waiting}
        container = {"name": running["name"], "image": running["image"], "imageID": "", "ready": ready}
        container |= {
            "restartCount": self.restarts,
            "state": state,
            "lastState": {"terminated": self.last_exit},
        }
        is_main = running is self.container
        status = {
            "phase": "Running" if is_main else "Pending",
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "containerStatuses": [container] if is_main else None,
            "initContainerStatuses": None if is_main else [container],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        if status != self.reported:
            self.plane.call("PATCH", f"{self.api}/pods/{self.name}/status", {"status": status})
            self.reported = status

    def terminate(self):
        if not self.process or self.process.poll() is not None:
            self.plane.call("DELETE", f"{self.api}/pods/{self.name}?gracePeriodSeconds=0")
        elif not self.is_stopping:  # a second signal would tell it not to drain
            self.is_stopping = True
            with suppress(psutil.NoSuchProcess):
                self.main_process.terminate()


class Node:
    def __init__(self, plane, images):
        checkout = Installation()
        self.plane, self.pods, self.images = plane, {}, defaultdict(lambda: checkout, images)
        self.addresses = addresses()
        register_node(plane, **{GPU: "1"})

    def run(self, stop):
        while not stop.wait(0.5):
            with suppress(OSError, HTTPException):  # the API server is away, or a Pod has just gone
                for manifest in self.plane.get(f"/api/v1/pods?fieldSelector=spec.nodeName={NAME}")["items"]:
                    if (name := manifest["metadata"]["name"]) not in self.pods:
                        self.pods[name] = Pod(self.plane, manifest, next(self.addresses), self.images)
                    with suppress(urllib.error.HTTPError):
                        pod = self.pods[name]
                        pod.terminate() if "deletionTimestamp" in manifest["metadata"] else pod.sync()

    def live(self, prefix):
        pods = [pod for name, pod in list(self.pods.items()) if name.startswith(prefix)]
        return [pod for pod in pods if pod.process and pod.process.poll() is None]

    def logs(self):
        return "\n".join(f"--- {name}\n{pod.log[-1500:]}" for name, pod in list(self.pods.items())[-8:])


@contextmanager
def running_node(plane, images=None):
    node = Node(plane, images or {})
    try:
        with in_background(node.run):
            yield node
    finally:
        for pod in node.live(""):
            kill_tree(pod.process)
