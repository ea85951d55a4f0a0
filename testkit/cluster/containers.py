"""What the test node runs a container from: an installation on this machine, or a built image."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from testkit.engines.vllm import VLLM

_IMAGES_USER = 65532
_SERVICE_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"  # /var/run is a link to /run


@dataclass(frozen=True)
class Installation:
    """With no namespaces, mount paths become the pod's folders, and its token comes as a kubeconfig."""

    variables: dict = field(default_factory=dict)
    # A copy, since pytest changes the variables while the node's thread reads them.
    inherited: dict = field(default_factory=os.environ.copy, repr=False)

    def locate(self, text, mounts):
        for path, folder in mounts.items():
            text = re.sub(f"(^|=){path}/", rf"\g<1>{folder}/", text)
        return text

    def launch(self, pod, container, arguments, env):
        token = pod.token()
        kubeconfig = pod.plane.write_kubeconfig(pod.folder / "kubeconfig", token) if token else os.devnull
        own = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "KUBECONFIG": str(kubeconfig)}
        program = [VLLM] if container["command"] == ["vllm"] else container["command"]
        # The machine's variables stand in for the image's: they say how to reach the model hub.
        return [*program, *arguments], self.inherited | env | own | self.variables

    def main_process(self, process):
        return psutil.Process(process.pid)


@dataclass(frozen=True)
class BuiltImage:
    """Runs as PID 1, with the pod's user, mounts and in-cluster credentials. It shares only the network."""

    root: Path
    variables: dict

    def locate(self, text, mounts):
        return text

    def launch(self, pod, container, arguments, env):
        mounts, env = pod.mounts(container), self.variables | env
        if token := pod.token():
            (folder := mounts.setdefault(_SERVICE_ACCOUNT, pod.folder / "account")).mkdir(exist_ok=True)
            (folder / "token").write_text(token)
            shutil.copyfile(pod.plane.certificate, folder / "ca.crt")
            server = urlsplit(pod.plane.url)
            env |= {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": str(server.port)}

        security = pod.manifest["spec"]["securityContext"] | container["securityContext"]
        sandbox = ["--ro-bind" if security["readOnlyRootFilesystem"] else "--bind", self.root, "/"]
        sandbox += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
        for path in ("/sys", "/etc/resolv.conf", "/etc/hosts"):
            sandbox += ["--ro-bind", path, path]
        writable = {each["mountPath"] for each in container["volumeMounts"] if not each.get("readOnly")}
        for path, folder in mounts.items():
            (self.root / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)
            sandbox += ["--bind" if path in writable else "--ro-bind", folder, path]
        sandbox += ["--unshare-pid", "--as-pid-1", "--chdir", "/"]
        user = [
            f"--reuid={security.get('runAsUser', _IMAGES_USER)}",
            f"--regid={security.get('runAsGroup', 0)}",
            "--clear-groups",
        ]
        return [shutil.which("bwrap"), *sandbox, "setpriv", *user, *container["command"], *arguments], env

    def main_process(self, process):
        sandbox = psutil.Process(process.pid)
        return next(iter(sandbox.children()), sandbox)
