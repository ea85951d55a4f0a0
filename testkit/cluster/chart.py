"""The chart on a cluster: our own control plane, or the one that SETPOINT_TEST_KUBECONFIG names."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from testkit.cluster.control_plane import TOOLS, Tools, control_plane
from testkit.cluster.process_node import running_node
from testkit.processes import ROOT, free_port, kill_tree, status_of, wait_for

NAMESPACE, OPERATOR_NAMESPACE = "setpoint-test", "setpoint-test-operator"
RESOURCES = f"/apis/setpoint.dev/v1alpha1/namespaces/{NAMESPACE}/llmdeployments"
CHART = ROOT / "charts/setpoint"
CRD, GATEWAY_CRD = "crd/llmdeployments.setpoint.dev", "crd/llmgateways.setpoint.dev"


class Cluster:
    def __init__(self, plane, node, stack):
        """`node` is None on a cluster that isn't ours."""
        self.plane, self.node, self._stack = plane, node, stack

    def kubectl(self, *arguments, **options):
        return self.plane.kubectl(f"--namespace={NAMESPACE}", *arguments, **options)

    def apply(self, *documents, namespace=NAMESPACE):
        together = {"apiVersion": "v1", "kind": "List", "items": documents}
        self.kubectl("apply", f"--namespace={namespace}", "-f", "-", stdin=together)

    def helm(self, command, *flags, chart=CHART):
        chart = [chart] * (command != "uninstall")
        if chart and not self.node:
            chart += ["--values", os.environ["SETPOINT_TEST_VALUES"]]  # it names the images
        elif chart:
            chart += ["--set=image=setpoint:test"]
        namespace = f"--namespace={OPERATOR_NAMESPACE}"
        self.plane.run("helm", command, "setpoint", *chart, namespace, "--wait=legacy", *flags)

    def get(self, plural, name, api="/api/v1"):
        return self.plane.get(f"{api}/namespaces/{NAMESPACE}/{plural}/{name}")

    def resource(self, name):
        return self.plane.get(f"{RESOURCES}/{name}")

    def status(self, name):
        return self.resource(name)["status"]

    def until(self, probe, what):
        def explain():
            return f"{what}\n{self.plane.get(RESOURCES)}\n{self.node.logs() if self.node else ''}"

        return wait_for(probe, explain, seconds=540, every=0.5)

    def await_crds(self):
        """`kubectl wait` fails at once on a CRD that has no conditions yet, so it is asked again."""
        waiting = ("wait", "--for=condition=Established", "crd", "--all")
        self.until(lambda: self.kubectl(*waiting, check=False).returncode == 0, "the CRDs to be established")

    def condition(self, name, kind, truth="True", reason=None):
        """Waits for it, as of the latest spec."""

        def find():
            resource = self.resource(name)
            for each in resource["status"].get("conditions", []):
                is_current = each["observedGeneration"] == resource["metadata"]["generation"]
                if is_current and (each["type"], each["status"]) == (kind, truth):
                    return each if reason in (None, each["reason"]) else None
            return None

        return self.until(find, f"{name} to have {kind}={truth} {reason or ''}")

    def pods(self, name, component):
        labels = f"setpoint.dev/deployment={name},app.kubernetes.io/component={component}"
        pods = self.plane.get(f"/api/v1/namespaces/{NAMESPACE}/pods?labelSelector={labels}")["items"]
        return {pod["metadata"]["name"]: pod for pod in pods}

    def operators(self):
        pods = self.plane.get(f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods")["items"]
        return {pod["metadata"]["name"]: pod for pod in pods}

    def leader(self):
        path = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases"
        return next((lease["spec"].get("holderIdentity") for lease in self.plane.get(path)["items"]), None)

    def kill_operator(self):
        if self.node:
            kill_tree(self.node.pods[self.leader()].process)  # as when a container's first process dies
        else:
            self.kubectl("delete", "pod", self.leader(), f"--namespace={OPERATOR_NAMESPACE}", "--force")

    def log(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        return self.node.pods[name].log if self.node else self.kubectl("logs", name, "-n", namespace).stdout

    def url(self, pod):
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        if self.node:
            return f"http://{pod['status']['podIP']}:{port}"
        local, metadata = free_port(), pod["metadata"]
        command = [TOOLS / "kubectl", f"--kubeconfig={self.plane.kubeconfig}", "-n", metadata["namespace"]]
        forward = [*command, "port-forward", metadata["name"], f"{local}:{port}"]
        self._stack.callback(kill_tree, subprocess.Popen(forward, stdout=subprocess.DEVNULL))
        wait_for(lambda: status_of(f"http://127.0.0.1:{local}/health"), "the port to be forwarded")
        return f"http://127.0.0.1:{local}"

    def gateway_url(self, name):
        return self.url(next(iter(self.pods(name, "gateway").values())))


def create_namespaces(cluster):
    for name in (NAMESPACE, OPERATOR_NAMESPACE):
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.kubectl(
            "create", "-f", "-", stdin={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        )


@contextmanager
def installed(folder, *flags, chart=CHART, images=None):
    """On another's cluster it refuses to run beside a real installation, and removes what it made."""
    with ExitStack() as stack:
        if kubeconfig := os.environ.get("SETPOINT_TEST_KUBECONFIG"):
            cluster = Cluster(Tools(folder, kubeconfig), None, stack)
            is_in_use = cluster.kubectl("get", CRD, "--ignore-not-found").stdout
            assert not is_in_use, "this cluster has Setpoint's CRD; the tests need one without it"
        else:
            plane = stack.enter_context(control_plane(folder))
            cluster = Cluster(plane, stack.enter_context(running_node(plane, images)), stack)
        create_namespaces(cluster)
        if not cluster.node:
            stack.callback(cluster.kubectl, "delete", "namespace", NAMESPACE, OPERATOR_NAMESPACE)
            stack.callback(
                cluster.kubectl,
                "delete",
                CRD,
                GATEWAY_CRD,
                "crd/llmtuners.setpoint.dev",
                "--ignore-not-found",
            )
            stack.callback(cluster.helm, "uninstall", "--ignore-not-found")
        cluster.helm("install", *flags, chart=chart)
        yield cluster
