"""The state folder: one JSON file for each deployment, holding the resource with its status."""

import fcntl
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from setpoint_operator.control.events import loss
from setpoint_operator.control.summary import Stamp
from setpoint_operator.spec.names import API_VERSION, KIND, TUNER_KIND
from setpoint_operator.spec.section import Section
from setpoint_operator.status import Status, TunerStatus
from setpoint_operator.status.salvage import status_of
from setpoint_tuner.files import set_aside, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_ANNOTATIONS_FILE = "annotations.json"


class StateError(Exception):
    pass


class DamagedStateError(StateError):
    pass


@dataclass(frozen=True)
class Saved:
    name: str
    generation: int
    spec: dict[str, Any]
    status: Status
    lost: Sequence[str] = ()  # the fields of its status that couldn't be read

    @property
    def kind(self) -> str:
        return TUNER_KIND if isinstance(self.status, TunerStatus) else KIND

    def as_resource(self) -> dict[str, Any]:
        metadata = {"name": self.name, "generation": self.generation}
        return {
            "apiVersion": API_VERSION,
            "kind": self.kind,
            "metadata": metadata,
            "spec": self.spec,
            "status": self.status.as_json(),
        }

    def with_spec(self, spec: Section) -> "Saved":
        fields = spec.model_dump(mode="json", exclude_unset=True)
        return self if fields == self.spec else replace(self, spec=fields, generation=self.generation + 1)

    def stopped(self) -> "Saved":
        status = Stamp(self.status, self.generation, time.time()).halted(
            None, "Stopped", "`setpoint up` isn't running."
        )
        return replace(
            self,
            status=status.model_copy(update={"replicas": 0, "ready_replicas": 0, "ready_gateways": None}),
        )


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Held for as long as `setpoint up` runs this deployment. The OS lets go of it if we die."""
        try:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
            lock = (self.folder / name / "lock").open("w")
        except OSError as error:
            raise StateError(f"--state-dir {self.folder} can't be written: {error.strerror}") from None
        with lock:
            # A few tries, because `setpoint status` holds it for a moment to see whether we run.
            if not any(_try_lock(lock.fileno(), fcntl.LOCK_EX, after=wait) for wait in (0, 0.05, 0.2)):
                raise StateError(
                    f"another `setpoint up` runs {name} from {self.folder}; "
                    "stop it, or use another --state-dir"
                )
            yield

    def names(self) -> list[str]:
        """Those that run first, then the most recently saved."""
        files = sorted(self.folder.glob("*/state.json"), key=lambda file: -file.stat().st_mtime)
        return sorted((file.parent.name for file in files), key=lambda name: not self.is_running(name))

    def is_running(self, name: str) -> bool:
        try:
            with (self.folder / name / "lock").open() as lock:
                return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False

    def load(self, name: str) -> Saved | None:
        path = self._path(name)
        try:
            content = json.loads(path.read_bytes())
            if content["formatVersion"] > FORMAT_VERSION:
                raise StateError(f"{path} is from a newer Setpoint; upgrade, or use another --state-dir")
            resource = content["resource"]
            status, lost = status_of({"kind": resource["kind"], "status": resource["status"]})
            saved = Saved(name, int(resource["metadata"]["generation"]), dict(resource["spec"]), status, lost)
            _check(saved)
            return saved
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StateError(f"{path} can't be read: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise DamagedStateError(f"{path} is damaged") from None

    def resume(self, name: str, blank: Status) -> Saved:
        """It is marked as stopped, in case the last run was killed before it could do that."""
        new = Saved(name, 0, {}, blank)
        if (saved := self.load_or_set_aside(name) or new).kind != new.kind:
            raise StateError(f"{self.folder / name} is an {saved.kind}'s; use another name or --state-dir")
        return saved.stopped()

    def load_or_set_aside(self, name: str) -> Saved | None:
        try:
            saved = self.load(name)
        except DamagedStateError as error:
            aside = set_aside(self._path(name))
            logger.warning("%s. It is kept as %s, and tuning starts over.", error, aside.name)
            return None
        if saved and saved.lost:
            aside = set_aside(self._path(name))
            self.save(saved)
            logger.warning("%s The file as it was is kept as %s.", loss(saved.lost).message, aside)
        return saved

    def save(self, saved: Saved) -> None:
        content = {"formatVersion": FORMAT_VERSION, "resource": saved.as_resource()}
        write_atomically(self._path(saved.name), json.dumps(content, indent=2))

    def annotations(self, name: str) -> dict[str, str]:
        """What stands for the resource's own here, since `up` must not write to the manifest."""
        try:
            entries = json.loads((self.folder / name / _ANNOTATIONS_FILE).read_bytes())
            return {key: str(value) for key, value in entries.items() if value}
        except (OSError, ValueError, AttributeError):
            return {}

    def annotate(self, name: str, annotations: Mapping[str, str | None]) -> None:
        write_atomically(self.folder / name / _ANNOTATIONS_FILE, json.dumps(annotations))

    def _path(self, name: str) -> Path:
        return self.folder / name / "state.json"


def _check(saved: Saved) -> None:
    """State that can't be written back or shown, such as a time past any date, would fail every pass."""
    Status.model_validate_json(json.dumps(saved.status.as_json(), ensure_ascii=False).encode())
    str.encode(saved.spec.get("model", ""))


def _try_lock(descriptor: int, kind: int, after: float = 0) -> bool:
    time.sleep(after)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
