"""Runs a command in namespaces and cgroups of its own, with no route out, and checks what it leaves.

When the command ends, the kernel ends everything that it started.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from testkit.real_node import cgroups

INSIDE_VARIABLE = "SETPOINT_TEST_SANDBOX"
UNSHARE = [
    *("unshare", "--mount", "--propagation=private", "--pid", "--uts", "--ipc"),
    *("--fork", "--kill-child", "--mount-proc"),
]
# The shell stays as the first process, to reap orphans.
_SET_UP = """
for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
mount -t tmpfs run /run
ip link set lo up
"$@"
exit
"""
_TUNABLES = ("kernel/panic", "kernel/panic_on_oops", "vm/overcommit_memory", "net/ipv4/ip_forward")


def machine_state():
    """What a node would change, if it weren't contained."""
    return {
        "tunables": {name: Path("/proc/sys", name).read_text() for name in _TUNABLES},
        "mounts": Path("/proc/self/mounts").read_text().splitlines(),
        "links": sorted(os.listdir("/sys/class/net")),  # noqa: PTH208
        "routes": Path("/proc/net/route").read_text(),
        "cgroups": sorted(each for own in cgroups.own_cgroups().values() for each in own.glob("*/")),
        "folders": [
            each
            for parent in ("/run", "/var/lib", "/var/log", "/etc", "/opt", "/usr/libexec")
            for name in ("containerd", "kubelet", "kubernetes", "cni", "pods")
            if (each := Path(parent, name)).exists()
        ],
    }


def main(command):
    if os.geteuid() or "memory" not in cgroups.own_cgroups():
        sys.exit("a real node needs root, and a machine with cgroups version 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    before = machine_state()
    with (
        tempfile.TemporaryDirectory(prefix="setpoint-node-") as folder,
        cgroups.temporary_children(Path(folder).name) as children,
    ):
        sandbox = [*cgroups.joining(children), *UNSHARE, "--net", "sh", "-ec", _SET_UP, "sh"]
        code = subprocess.call(
            [*sandbox, *command], env=os.environ | {"TMPDIR": folder, INSIDE_VARIABLE: "1"}
        )
    if changed := {name: (before[name], now) for name, now in machine_state().items() if now != before[name]}:
        sys.exit(f"the machine isn't as it was: {changed}")
    print("The machine's tunables, mounts, network, cgroups and folders are as they were.")
    sys.exit(code)


if __name__ == "__main__":
    main(sys.argv[1:])
