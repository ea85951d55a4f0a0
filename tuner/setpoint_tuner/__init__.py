"""Judges an SLO and tunes engine knobs on live traffic. Start at `controller.decide`."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Public modules keep the paths that they were released at.
_MOVED = {f"{__name__}.{name}": f"{__name__}.offline.{name}" for name in ("planning", "profiles", "traces")}


class _ReleasedPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


sys.meta_path.insert(0, _ReleasedPaths())
