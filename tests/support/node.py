"""Stands in for a kubelet: runs each bound Pod's own command as a process, at its own loopback address.

With no namespaces to give a Pod, 0.0.0.0 in its arguments becomes its address, mount paths become
folders of its own, and its ServiceAccount's token comes as a kubeconfig.
"""

import base64
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.support.processes import kill_tree, status_of

NAME = "test-node"


class Pod:
    def __init__(self, plane, manifest, address):
        self.plane, self.manifest, self.address = plane, manifest, address
        self.name, namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        self.api = f"/api/v1/namespaces/{namespace}"
        (self.container,) = manifest["spec"]["containers"]
        self.folder = plane.folder / "pods" / self.name
        self.folder.mkdir(parents=True)
        self.process, self.restarts, self.last_exit, self.next_start, self.reported = None, -1, None, 0, None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def sync(self):
        if self.process and self.process.poll() is not None:
            self.last_exit = {
                "exitCode": abs(self.process.returncode),
                "reason": "Error",
                "message": self.log[-2048:],
            }
            self.process, self.next_start = None, time.monotonic() + min(30, 2 * 4**self.restarts)
        if not self.process and time.monotonic() >= self.next_start:
            self.start()
        self.report()

    def start(self):
        arguments = [
            each.replace("0.0.0.0", self.address).replace("$$", "$") for each in self.container["args"]
        ]
        for mount in self.container.get("volumeMounts", []):
            folder = self.mount(
                next(each for each in self.manifest["spec"]["volumes"] if each["name"] == mount["name"])
            )
            arguments = [
                re.sub(f"(^|=){mount['mountPath']}/", rf"\g<1>{folder}/", each) for each in arguments
            ]
        env = {each["name"]: self.value_of(each) for each in self.container.get("env", [])}
        # The machine's variables stand in for the image's: they say how to reach the model hub.
        env = os.environ | env | {"PATH": str(Path(sys.executable).parent)} | self.credentials()
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.container["command"], *arguments], env=env, stdout=log, stderr=log, cwd=self.folder
            )
        self.restarts += 1

    def mount(self, volume):
        folder = self.folder / volume["name"]
        folder.mkdir(exist_ok=True)
        if "configMap" in volume:
            for name, text in self.plane.call("GET", f"{self.api}/configmaps/{volume['configMap']['name']}")[
                "data"
            ].items():
                (folder / name).write_text(text)
        return folder

    def value_of(self, variable):
        if "value" in variable:
            return variable["value"]
        ((kind, source),) = variable["valueFrom"].items()
        plural = {"secretKeyRef": "secrets", "configMapKeyRef": "configmaps"}[kind]
        value = self.plane.call("GET", f"{self.api}/{plural}/{source['name']}")["data"][source["key"]]
        return base64.b64decode(value).decode() if plural == "secrets" else value

    def credentials(self):
        if self.manifest["spec"].get("automountServiceAccountToken") is False:
            return {"KUBECONFIG": os.devnull}
        path = f"{self.api}/serviceaccounts/{self.manifest['spec']['serviceAccountName']}/token"
        token = self.plane.call("POST", path, {"spec": {}})["status"]["token"]
        return {"KUBECONFIG": str(self.plane.write_kubeconfig(self.folder / "kubeconfig", token))}

    def report(self):
        probes = [
            self.container[kind]["httpGet"]
            for kind in ("startupProbe", "readinessProbe")
            if kind in self.container
        ]
        ready = bool(self.process) and all(
            status_of(f"http://{self.address}:{p['port']}{p['path']}") == 200 for p in probes
        )
        state = {"running": {}} if self.process else {"waiting": {"reason": "CrashLoopBackOff"}}
        container = {
            "name": self.container["name"],
            "image": self.container["image"],
            "imageID": "",
            "ready": ready,
        }
        container |= {
            "restartCount": self.restarts,
            "state": state,
            "lastState": {"terminated": self.last_exit},
        }
        status = {
            "phase": "Running",
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "containerStatuses": [container],
        }
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        if status != self.reported:
            self.plane.call("PATCH", f"{self.api}/pods/{self.name}/status", {"status": status})
            self.reported = status

    def terminate(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        else:
            self.plane.call("DELETE", f"{self.api}/pods/{self.name}?gracePeriodSeconds=0")


class Node:
    def __init__(self, plane):
        self.plane, self.pods, self.stopping = plane, {}, threading.Event()
        # A subnet of its own, so that two test runs on one machine don't meet.
        self.addresses = (f"127.{1 + os.getpid() % 90}.0.{host}" for host in count(2))
        room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": NAME}, "status": status})
        plane.call("PATCH", f"/api/v1/nodes/{NAME}", {"spec": {"taints": None}})

    def run(self):
        while not self.stopping.wait(0.5):
            for manifest in self.plane.call("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={NAME}")[
                "items"
            ]:
                if (name := manifest["metadata"]["name"]) not in self.pods:
                    self.pods[name] = Pod(self.plane, manifest, next(self.addresses))
                try:
                    self.pods[name].terminate() if "deletionTimestamp" in manifest["metadata"] else self.pods[
                        name
                    ].sync()
                except urllib.error.HTTPError as error:
                    if error.code != 404:  # it, or something that it mounts, is gone or not there yet
                        raise

    def live(self, prefix):
        pods = [pod for name, pod in list(self.pods.items()) if name.startswith(prefix)]
        return [pod for pod in pods if pod.process and pod.process.poll() is None]

    def logs(self):
        return "\n".join(
            f"--- {name}\n{pod.log[-1500:]}" for name, pod in self.pods.items() if pod.restarts >= 0
        )


@contextmanager
def running_node(plane):
    node = Node(plane)
    thread = threading.Thread(target=node.run)
    thread.start()
    try:
        yield node
    finally:
        node.stopping.set()
        thread.join()
        for pod in node.live(""):
            kill_tree(pod.process)
