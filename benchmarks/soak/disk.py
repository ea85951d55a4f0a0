"""A folder whose disk can be filled."""

import errno
import resource
import subprocess
from contextlib import contextmanager, suppress

import psutil

_SMALL_FILE_BYTES = 512  # less than any state, and enough for a library to test its temporary folder


class SmallDisk:
    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, _):
        filler = self.folder / "filler"
        try:
            with filler.open("wb", buffering=0) as file:
                _write_until_full(file)
            yield
        finally:
            filler.unlink()


class FileSizeLimit:
    """Where nothing may be mounted: the kernel refuses the writers' writes all the same, with EFBIG."""

    def __init__(self, folder):
        self.folder = folder

    @contextmanager
    def full(self, writers):
        """`writers` is asked again afterwards, because a process started meanwhile inherits the limit."""
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        _limit(writers(), (_SMALL_FILE_BYTES, usual[1]))
        try:
            yield
        finally:
            _limit(writers(), usual)


@contextmanager
def fillable(folder, *, may_mount):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "soak", folder]
    if not (may_mount and subprocess.run(mount, capture_output=True).returncode == 0):
        yield FileSizeLimit(folder)
        return
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["cp", "-r", folder, f"{folder}-copy"], check=True)  # the logs outlive the mount
        subprocess.run(["umount", "--lazy", folder], check=True)


def _write_until_full(file):
    try:
        while True:
            file.write(bytes(4096))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


def _limit(processes, limits):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_FSIZE, limits)
