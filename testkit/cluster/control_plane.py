"""A real Kubernetes control plane on loopback. It never touches the user's own context."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.request
from contextlib import contextmanager
from functools import cached_property

from testkit.processes import ROOT, free_port, kill_tree, wait_for

TOOLS = ROOT / ".tools/control-plane/bin"
_GO = os.environ | {"GOGC": "300"}  # more memory, for less of the CPU that it shares with what is tested


class Tools:
    """kubectl and Helm, held to one kubeconfig."""

    def __init__(self, folder, kubeconfig):
        self.folder, self.kubeconfig = folder, kubeconfig

    def run(self, tool, *arguments, stdin=None, check=True):
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(self.folder / "cache")}
        env |= {f"HELM_{kind}_HOME": str(self.folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        result = subprocess.run(
            [TOOLS / tool, *arguments],
            input=stdin and json.dumps(stdin),
            env=env,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def get(self, path):
        return json.loads(self.kubectl("get", "--raw", path).stdout)


class ControlPlane(Tools):
    def __init__(self, folder, address, more_flags):
        self.url, self._more_flags = f"https://{address}:{free_port()}", more_flags
        self.token, self.certificate = secrets.token_hex(), folder / "certs/apiserver.crt"
        super().__init__(folder, self.write_kubeconfig(folder / "admin.json", self.token))
        self.processes, self._commands = {}, {}

    def start(self, program, **flags):
        flags |= self._more_flags.get(program, {})
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = self._commands.setdefault(program, [TOOLS / program, *arguments])
        with (self.folder / f"{program}.log").open("a") as log:
            self.processes[program] = subprocess.Popen(command, stdout=log, stderr=log, env=_GO)

    def restart_api_server(self):
        kill_tree(self.processes["kube-apiserver"])
        self.start("kube-apiserver")
        self.wait_until_up()

    def wait_until_up(self):
        log = self.folder / "kube-apiserver.log"
        wait_for(self.is_up, lambda: log.read_text()[-2000:], seconds=120, every=0.5)

    def get(self, path):
        return self.call("GET", path)

    def write_kubeconfig(self, path, token):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": self.url, "certificate-authority": str(self.certificate)},
                }
            ],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def call(self, method, path, body=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers, method=method
        )
        with self._opener.open(request, timeout=20) as reply:
            return (
                json.load(reply) if reply.headers.get_content_type() == "application/json" else reply.read()
            )

    @cached_property
    def _opener(self):
        """It fails, and is tried again, until the API server has written its certificate."""
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        return urllib.request.build_opener(https, urllib.request.ProxyHandler({}))

    def is_up(self):
        try:
            # The controller manager exits if /healthz takes 10 s more to pass, as on a busy machine.
            return self.get("/healthz") and self.get("/api/v1/namespaces/default")
        except OSError:
            return False


@contextmanager
def control_plane(folder, address="127.0.0.1", more_flags=None):
    """`more_flags` are by program."""
    assert (TOOLS / "kube-apiserver").exists(), "the control plane isn't installed; run `make tools`"
    plane, key = ControlPlane(folder, address, more_flags or {}), folder / "service-accounts.key"
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)

    try:
        plane.start(
            "etcd",
            unsafe_no_fsync="true",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        plane.start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=address,
            advertise_address=address,
            secure_port=plane.url.rpartition(":")[2],
            cert_dir=folder / "certs",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer=plane.url,
            service_cluster_ip_range="127.96.0.0/16",
            endpoint_reconciler_type="none",
        )
        plane.wait_until_up()
        shared = {"kubeconfig": plane.kubeconfig, "leader_elect": "false", "secure_port": 0}
        shared |= {"kube_api_qps": 500, "kube_api_burst": 500}  # the defaults take a minute for 400 pods
        controllers = "deployment,replicaset,garbagecollector,serviceaccount,namespace,disruption"
        plane.start("kube-controller-manager", controllers=controllers, **shared)
        plane.start("kube-scheduler", **shared)
        yield plane
    finally:
        for process in plane.processes.values():
            kill_tree(process)
