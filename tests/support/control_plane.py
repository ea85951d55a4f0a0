"""A real Kubernetes control plane on loopback. It never touches the user's own context."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

from tests.support.processes import ROOT, free_port, kill_tree, wait_for

TOOLS = ROOT / ".tools/control-plane/bin"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.url = folder, f"https://127.0.0.1:{free_port()}"
        self.token, self.certificate = secrets.token_hex(), folder / "certs/apiserver.crt"
        self.kubeconfig = self.write_kubeconfig(folder / "admin.json", self.token)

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
        with urllib.request.urlopen(
            request, context=ssl.create_default_context(cafile=self.certificate), timeout=20
        ) as reply:
            return json.load(reply)

    def run(self, tool, *arguments, stdin=None, check=True):
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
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

    def is_up(self):
        try:
            return self.call("GET", "/api/v1/namespaces/default")
        except OSError:
            return False


@contextmanager
def control_plane(folder):
    assert (TOOLS / "kube-apiserver").exists(), "the control plane isn't installed; run `make test`"
    plane, key = ControlPlane(folder), folder / "service-accounts.key"
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)

    with ExitStack() as stack:

        def start(program, **flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            stack.callback(kill_tree, subprocess.Popen([TOOLS / program, *arguments], stdout=log, stderr=log))

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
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
        wait_for(
            plane.is_up, lambda: (folder / "kube-apiserver.log").read_text()[-2000:], seconds=120, every=0.5
        )
        shared = {"kubeconfig": plane.kubeconfig, "leader_elect": "false", "secure_port": 0}
        controllers = "deployment,replicaset,garbagecollector,serviceaccount,namespace"
        start("kube-controller-manager", controllers=controllers, **shared)
        start("kube-scheduler", **shared)
        yield plane
