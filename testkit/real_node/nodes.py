"""A control plane, DNS and nodes on one bridge. This process can reach Services and pods, as a node can."""

import json
import os
import shlex
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testkit.cluster.control_plane import TOOLS, control_plane
from testkit.processes import ROOT, kill_tree, wait_for
from testkit.real_node import cgroups
from testkit.real_node.sandbox import INSIDE_VARIABLE, UNSHARE

NODE_TOOLS = ROOT / ".tools/node"
BRIDGE, SERVICES, PODS = "10.200.0.1", "10.96.0.0/16", "10.244.0.0/16"
PAUSE_IMAGE = "localhost/pause:check"
_VARIABLES = os.environ | {"PATH": f"{NODE_TOOLS / 'bin'}:{TOOLS}:{os.environ['PATH']}"}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "clusterDNS": [BRIDGE],
    "clusterDomain": "cluster.local",
    "volumePluginDir": "/var/lib/volume-plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi", "nodefs.available": "500Mi", "imagefs.available": "500Mi"},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def kube_proxy(name, kubeconfig):
    flags = [f"--kubeconfig={kubeconfig}", f"--hostname-override={name}", f"--cluster-cidr={PODS}"]
    return ["kube-proxy", *flags, "--proxy-mode=iptables", "--conntrack-max-per-core=0", "--oom-score-adj=0"]


class Node:
    def __init__(self, number, plane):
        self.name, self.address, self.pods = f"node-{number}", f"10.200.0.1{number}", f"10.244.{number}.0/24"
        self.folder, self._plane = plane.folder / self.name, plane

    def connect(self):
        ip(f"netns add {self.name}")
        ip(f"link add {self.name} master bridge up type veth peer name eth0 netns {self.name}")
        ip(f"route add {self.pods} via {self.address}")
        for command in ("link set lo up", "link set eth0 up", f"address add {self.address}/24 dev eth0"):
            ip(f"-netns {self.name} {command}")
        ip(f"-netns {self.name} route add {SERVICES} dev eth0")

    def start(self, images):
        self._write_settings()
        (self.folder / "images").symlink_to(images)
        entering = [
            *cgroups.joining(cgroups.make_children(self.name)),
            "nsenter",
            f"--net=/run/netns/{self.name}",
        ]
        script = ["sh", Path(__file__).with_name("node.sh"), self.folder, *cgroups.own_cgroups()]
        with (self.folder / "node.log").open("w") as log:
            return subprocess.Popen(
                [*entering, *UNSHARE, "--cgroup", *script], env=_VARIABLES, stdout=log, stderr=log
            )

    def lose(self):
        """As when its cable is pulled: nothing is told, and no connection is closed."""
        ip(f"link set {self.name} down")

    def is_ready(self):
        nodes = self._plane.get(f"/api/v1/nodes?fieldSelector=metadata.name={self.name}")["items"]
        conditions = (each for node in nodes for each in node["status"]["conditions"])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    def logs(self):
        return "".join(f"--- {log}\n{log.read_text()[-1500:]}" for log in self.folder.glob("*.log"))

    def _write_settings(self):
        folder, kubeconfig = self.folder, self._plane.kubeconfig
        (folder / "cni").mkdir(parents=True)
        bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
        bridge["ipam"] = {"type": "host-local", "subnet": self.pods}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        (folder / "cni/pods.conflist").write_text(json.dumps(network))
        plugins = NODE_TOOLS / "debian/usr/lib/cni"
        (folder / "containerd.toml").write_text(
            _CONTAINERD.format(pause=PAUSE_IMAGE, plugins=plugins, folder=folder)
        )
        (folder / "kubelet.json").write_text(json.dumps(_KUBELET))
        kubelet = ["kubelet", "--config=kubelet.json", f"--kubeconfig={kubeconfig}"]
        kubelet += [f"--hostname-override={self.name}", f"--node-ip={self.address}"]
        for command in (kubelet, kube_proxy(self.name, kubeconfig)):
            (folder / command[0]).write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
            (folder / command[0]).chmod(0o755)


@contextmanager
def real_nodes(folder, images, count=2):
    """`images` is a folder of archives. Gives the control plane and the nodes."""
    assert os.environ.get(INSIDE_VARIABLE), "this changes the network, so run it by `make check-node`"
    ip("link add bridge up address 02:00:00:00:00:01 type bridge")
    ip(f"address add {BRIDGE}/24 dev bridge")
    ip(
        "link add spare master bridge up type veth peer name spare-end"
    )  # a bridge with no port has no carrier
    ip("link set spare-end up")
    ip(f"route add {SERVICES} dev bridge")
    for_nodes = {
        "kube-apiserver": {
            "service_cluster_ip_range": SERVICES,
            "endpoint_reconciler_type": "lease",
            "kubelet_preferred_address_types": "InternalIP",
            "default_unreachable_toleration_seconds": 10,  # a lost node's pods are otherwise kept for 300
        },
        "kube-controller-manager": {
            "controllers": "*",
            "flex_volume_plugin_dir": folder / "volume-plugins",
            "root_ca_file": folder / "certs/apiserver.crt",
            "node_monitor_grace_period": "30s",
        },
    }
    with control_plane(folder, BRIDGE, for_nodes) as plane, ExitStack() as stack:
        nodes = [Node(number, plane) for number in range(1, count + 1)]
        for node in nodes:
            node.connect()
            for other in nodes:
                if other is not node:
                    ip(f"-netns {node.name} route add {other.pods} via {other.address}")
            stack.callback(kill_tree, node.start(images))
        for node in nodes:
            wait_for(node.is_ready, node.logs, seconds=600, every=1)
        corefile = folder / "Corefile"
        corefile.write_text(
            f".:53 {{\nbind {BRIDGE}\nkubernetes cluster.local {{\nkubeconfig {plane.kubeconfig}\n}}\n}}"
        )
        for command in (["coredns", "-conf", corefile], kube_proxy(nodes[0].name, plane.kubeconfig)):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            stack.callback(kill_tree, subprocess.Popen(command, env=_VARIABLES, stdout=log, stderr=log))
        yield plane, nodes
