"""The site builds, and the commands that install call what they should. Docker and kind are stand-ins."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from testkit.cluster.control_plane import TOOLS
from testkit.processes import ROOT

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def make(folder, stand_ins, *arguments):
    """Gives what it printed, and each call of a stand-in."""
    for name in stand_ins:
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {folder}/calls\n')
        (folder / name).chmod(0o755)
    env = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["make", "--silent", *arguments], cwd=ROOT, env=env, text=True)
    calls = (folder / "calls").read_text().splitlines()
    for target in re.findall(r"--target (\w+)", " ".join(calls)):
        assert f" AS {target}\n" in (ROOT / "Dockerfile").read_text()
    return printed, calls


def images_installed_by(command):
    words = [each for each in shlex.split(command)[3:] if each != "--wait"]
    objects = subprocess.check_output([TOOLS / "helm", "template", *words], cwd=ROOT, text=True)
    return set(re.findall(r"[\w./]*setpoint[-a-z]*:[0-9.]+", objects))


@pytest.mark.cluster
def test_the_images_that_are_pushed_are_those_that_the_printed_command_installs(tmp_path):
    printed, calls = make(tmp_path, ["docker"], "images", "REGISTRY=registry.example/team/", "GPU=1")
    pushed = {each.split()[-1] for each in calls if each.startswith("docker push")}
    assert pushed == images_installed_by(printed) and f"registry.example/team/setpoint:{VERSION}" in pushed


@pytest.mark.cluster
def test_the_images_that_are_loaded_into_kind_are_those_that_are_installed(tmp_path):
    _, calls = make(tmp_path, ["docker", "kind", "kubectl", "helm"], "kind")
    load, install = (
        next(each for each in calls if each.startswith(start)) for start in ("kind load", "helm")
    )
    assert set(load.split()[-2:]) < images_installed_by(install) and calls[-1].startswith("kubectl wait")


def test_the_site_builds_with_no_broken_link(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True
    )
    assert "make demo" in (tmp_path / "index.html").read_text()
