"""Builds the control and CPU engine images from the Dockerfile with buildah, which needs no daemon."""

import argparse
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from testkit.processes import ROOT
from testkit.real_node.nodes import NODE_TOOLS, PAUSE_IMAGE

STORE, _DEBIAN = ROOT / ".tools/images", ROOT / ".tools/debian"
ARCHIVES = STORE / "archives"  # for a node to import
IMAGES = {"control": "localhost/setpoint:check", "engine": "localhost/setpoint-engine:check"}
_STAND_IN = "localhost/stand-in:latest"
_PACKAGES = "python3,python3-pip,python3-dev,python-is-python3,g++,ca-certificates"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*arguments: object, capture: bool = True) -> str:
    """In a store of its own. Where overlays can't be mounted, set STORAGE_DRIVER=vfs."""
    driver = os.environ.get("STORAGE_DRIVER", "overlay")
    store = [f"--root={STORE}/root", f"--runroot={STORE}/run", f"--storage-driver={driver}"]
    store += ["--storage-opt=overlay.skip_mount_home=true"] * (driver == "overlay")
    done = subprocess.run(
        ["buildah", *store, *map(str, arguments)],
        env=os.environ | {"BUILDAH_ISOLATION": "chroot"},
        stdout=subprocess.PIPE if capture else None,
        text=True,
        check=True,
    )
    return (done.stdout or "").strip()


def bootstrap(root: Path) -> None:
    """Debian's Python in place of the official images, trusting whom this machine trusts."""
    shutil.rmtree(draft := root.with_suffix(".part"), ignore_errors=True)
    debootstrap = ["debootstrap", "--variant=minbase", f"--include={_PACKAGES}", "bookworm", str(draft)]
    subprocess.run(debootstrap, check=True, stdout=subprocess.DEVNULL)
    for unwanted in (
        *draft.glob("usr/lib/python3*/EXTERNALLY-MANAGED"),
        *draft.glob("var/cache/apt/**/*.deb"),
    ):
        unwanted.unlink()
    shutil.copy(ssl.get_default_verify_paths().cafile or _CERTIFICATES, f"{draft}{_CERTIFICATES}")
    draft.rename(root)


def stand_in_flags() -> list[str]:
    if not _DEBIAN.exists():
        bootstrap(_DEBIAN)
    container = buildah("from", "scratch")
    buildah("add", "--quiet", container, _DEBIAN, "/")
    variables = [f"PATH=/usr/local/bin:/usr/sbin:{os.defpath}", f"SSL_CERT_FILE={_CERTIFICATES}"]
    buildah("config", *(f"--env={each}" for each in variables), container)
    buildah("commit", "--quiet", "--rm", container, _STAND_IN)
    bases = re.findall(r"(?m)^FROM (python:\S+)", (ROOT / "Dockerfile").read_text())
    return ["--pull-never", *(f"--build-context={base}=container-image://{_STAND_IN}" for base in bases)]


def wheel_folder_flags() -> list[str]:
    """Where pip has a folder of wheels, as for torch's CPU build behind a firewall, the build has it too."""
    folders = [each for each in os.environ.get("PIP_FIND_LINKS", "").split() if Path(each).is_dir()]
    volumes = [f"--volume={each}:{each}:ro" for each in folders]
    return [*volumes, f"--env=PIP_FIND_LINKS={' '.join(folders)}"] if folders else []


def build_pause_image() -> None:
    """What holds a pod's namespaces open."""
    container = buildah("from", "scratch")
    buildah("add", "--quiet", container, (NODE_TOOLS / "bin/busybox").resolve(), "/busybox")
    buildah("config", '--entrypoint=["/busybox", "sleep", "2147483647"]', container)
    buildah("commit", "--quiet", "--rm", container, PAUSE_IMAGE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pull", action="store_true", help="use the Dockerfile's own bases, not a stand-in")
    args = parser.parse_args()
    if missing := [name for name in ("buildah", "bwrap", "debootstrap") if not shutil.which(name)]:
        sys.exit(f"{', '.join(missing)} not found; Debian has buildah, bubblewrap and debootstrap")
    if os.geteuid():
        sys.exit("this needs root, to build in a chroot and to run as the images' user")
    shutil.rmtree(STORE, ignore_errors=True)  # or old builds would fill the disk
    ARCHIVES.mkdir(parents=True)
    flags = [*([] if args.pull else stand_in_flags()), *wheel_folder_flags()]
    for target, name in IMAGES.items():
        buildah("build", "--layers", *flags, f"--target={target}", f"--tag={name}", ROOT, capture=False)
    build_pause_image()
    for target, name in (IMAGES | {"pause": PAUSE_IMAGE}).items():
        buildah("push", "--quiet", name, f"docker-archive:{ARCHIVES}/{target}.tar:{name}")


if __name__ == "__main__":
    main()
