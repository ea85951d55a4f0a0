"""Packs the plugin, so that a vLLM can import it with nothing installed or rebuilt."""

import io
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from setpoint_tuner.files import write_atomically
from setpoint_vllm import ENTRY_POINT, ENTRY_POINT_NAME

ARCHIVE = "setpoint-vllm.zip"
_PACKAGES = ("setpoint_vllm", "setpoint_engine", "setpoint_engine.core")  # their own modules, none below
_DISTRIBUTION = {
    "METADATA": "Metadata-Version: 2.1\nName: setpoint-vllm\nVersion: 0\n",
    "entry_points.txt": f"[vllm.general_plugins]\n{ENTRY_POINT_NAME} = {ENTRY_POINT}\n",
}


@cache
def plugin_archive(*, attaches: bool = False) -> bytes:
    """The same bytes each time, with no dates in them, so that applying it again changes nothing.

    If it `attaches`, it has an entry point, by which vLLM loads it with no flag.
    """
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for package in _PACKAGES:
            for module in sorted(files(package).iterdir(), key=lambda each: each.name):
                if module.name.endswith(".py"):
                    entry = ZipInfo(f"{package.replace('.', '/')}/{module.name}")
                    archive.writestr(entry, module.read_bytes(), ZIP_DEFLATED)
        for name, text in _DISTRIBUTION.items() if attaches else ():
            archive.writestr(ZipInfo(f"setpoint_vllm-0.dist-info/{name}"), text)
    return content.getvalue()


def write_plugin(folder: Path, *, attaches: bool = False) -> Path:
    path, content = folder.absolute() / ARCHIVE, plugin_archive(attaches=attaches)
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)
    return path


def attaching_variables(archive: str, theirs: Mapping[str, str]) -> dict[str, str]:
    """What to set, beside their own, so that vLLM loads the plugin."""

    def with_ours(name: str, ours: str, separator: str) -> dict[str, str]:
        return {
            name: separator.join(dict.fromkeys(filter(None, [*theirs.get(name, "").split(separator), ours])))
        }

    allowed = with_ours("VLLM_PLUGINS", ENTRY_POINT_NAME, ",") if "VLLM_PLUGINS" in theirs else {}
    return with_ours("PYTHONPATH", archive, ":") | allowed
