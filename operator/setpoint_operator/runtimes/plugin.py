"""Packs the plugin, so that a vLLM can import it with nothing installed or rebuilt."""

import io
from functools import cache
from importlib.resources import files
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from setpoint_tuner.files import write_atomically

ARCHIVE = "setpoint-vllm.zip"
_PACKAGES = ("setpoint_vllm", "setpoint_engine", "setpoint_engine.core")  # their own modules, none below


@cache
def plugin_archive() -> bytes:
    """The same bytes each time, with no dates in them, so that applying it again changes nothing."""
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for package in _PACKAGES:
            for module in sorted(files(package).iterdir(), key=lambda each: each.name):
                if module.name.endswith(".py"):
                    entry = ZipInfo(f"{package.replace('.', '/')}/{module.name}")
                    archive.writestr(entry, module.read_bytes(), ZIP_DEFLATED)
    return content.getvalue()


def write_plugin(folder: Path) -> Path:
    path = folder.absolute() / ARCHIVE
    if not path.is_file() or path.read_bytes() != plugin_archive():
        write_atomically(path, plugin_archive())
    return path
