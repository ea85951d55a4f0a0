"""A child of this process's own cgroup, in each version 1 hierarchy."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")


def own_cgroups():
    """Each one's folder, by its hierarchy's controllers."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        controllers: MOUNT / controllers.removeprefix("name=") / path.lstrip("/")
        for _, controllers, path in lines
        if controllers
    }


def make_children(name):
    children = [folder / name for folder in own_cgroups().values()]
    for child in children:
        child.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):  # a process can't join while they are empty
            if (child / setting).exists():
                (child / setting).write_text((child.parent / setting).read_text())
    return children


def joining(folders):
    """The start of a command line that runs the rest in these cgroups."""
    files = " ".join(f"'{folder}/cgroup.procs'" for folder in folders)
    return ["sh", "-c", f'for file in {files}; do echo $$ > "$file"; done && exec "$@"', "sh"]


@contextmanager
def temporary_children(name):
    try:
        yield make_children(name)
    finally:
        children, deadline = [folder / name for folder in own_cgroups().values()], time.monotonic() + 30
        # One stays busy for a moment after its last process has ended.
        while any(map(Path.exists, children)) and time.monotonic() < deadline:
            for folder in sorted((each for child in children for each in child.glob("**")), reverse=True):
                with suppress(OSError):
                    folder.rmdir()
            time.sleep(0.1)
