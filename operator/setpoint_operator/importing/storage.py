"""A pod's volumes: which become the model or the cache, which carry over, and whether each path is found."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from setpoint_operator.importing.command import VllmCommand
from setpoint_operator.importing.draft import Draft, Object
from setpoint_operator.importing.variables import CACHE_VARIABLES, ConfigMaps
from setpoint_operator.spec.pod.volumes import OUR_VOLUMES

_PATH = re.compile(r"""(?:^|[="':,\s])(/(?!/)[^\s"',:]*)""")
_WRITTEN_TO = re.compile(r".*(CACHE|TMP|HOME|WORKSPACE|LOG_DIR).*")
_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_OUR_CACHE = PurePosixPath("/cache")


class Storage:
    def __init__(
        self, pod: Object, container: Object, command: VllmCommand, variables: Mapping[str, str]
    ) -> None:
        self._volumes = {each["name"]: each for each in pod.get("volumes") or ()}
        self._mounts = list(container.get("volumeMounts") or ())
        self._variables = variables
        self._carried: dict[str, bool] = {}  # by volume
        others = [
            each for each in (*pod["containers"], *(pod.get("initContainers") or ())) if each is not container
        ]
        texts = [word for flag in command.flags if flag.name != "--download-dir" for word in flag.words]
        texts += [each for name, each in variables.items() if name not in (*CACHE_VARIABLES, "HOME")]
        # A claim is mounted only once, so one that anything else needs stays where it is.
        needed = [
            *map(self._mount_of, _paths_in(texts)),
            *(m for each in others for m in each.get("volumeMounts") or ()),
        ]
        self._needed = {each["name"] for each in needed if each}
        self._model = command.model or ""
        self._hub = _hub_folder(command.value_of("--download-dir"), variables)

    def config_file(self, path: str, config_maps: ConfigMaps) -> object:
        """Its text, if it is from a ConfigMap in the file."""
        if not (mount := self._mount_of(path)):
            return None
        source, name = self._volumes.get(mount["name"], {}).get("configMap") or {}, str(_within(mount, path))
        key = next((each["key"] for each in source.get("items") or () if each["path"] == name), name)
        return config_maps.get(source.get("name", ""), {}).get(key)

    @property
    def model_on_a_claim(self) -> str | None:
        claim, mount = self._lone_claim(self._model, other=self._hub)
        return f"pvc://{PurePosixPath(claim) / _within(mount, self._model)}" if claim else None

    @property
    def keeps_cache(self) -> bool:
        """Whether the hub's cache stays at its own path: in the image, or on a volume that carries over."""
        mount = self._mount_of(self._hub)
        return bool(self._carried.get(mount["name"]) if mount else self._is_offline)

    @property
    def _is_offline(self) -> bool:
        """Then a cache that is on no volume is in the image."""
        return any(self._variables.get(name, "").lower() in ("1", "true") for name in _OFFLINE)

    def is_mounted(self, path: str) -> bool:
        return bool(self._mount_of(path))

    def add_mounts(self, draft: Draft) -> None:
        taken = [self._mount_of(self._model)] if self.model_on_a_claim else []
        claim, mount = self._lone_claim(self._hub, other=self._model)
        if claim and draft.set("source.cacheClaimName", claim, f"volume {mount['name']}"):
            taken.append(mount)
            self._point_at(_OUR_CACHE / _within(mount, self._hub), draft)
        for each in self._mounts:
            is_ours = each in taken or each["mountPath"].rstrip("/") == "/dev/shm"
            if not is_ours and (carried := self.carry(each, draft)):
                draft.extend("pod.volumeMounts", [carried], f"the mount at {each['mountPath']}")
        if self.keeps_cache and self._variables.keys().isdisjoint(CACHE_VARIABLES):
            self._point_at(PurePosixPath(self._hub), draft)

    def carry(self, mount: Object, draft: Draft) -> Object | None:
        """Adds its volume, and gives the mount as it should be written."""
        name, origin = mount["name"], f"volume {mount['name']} at {mount['mountPath']}"
        renamed = {"name": f"own-{name}" if name in OUR_VOLUMES else name}
        if name not in self._carried:
            volume = self._volumes.get(name)
            if not volume or "hostPath" in volume:
                draft.leave_out(
                    origin, "a pod can't mount its node's files, or a claim of its own; use a shared claim"
                )
            self._carried[name] = bool(
                volume
                and "hostPath" not in volume
                and draft.extend("pod.volumes", [volume | renamed], origin)
            )
        return mount | renamed if self._carried[name] else None

    def check_paths(self, draft: Draft) -> None:
        if (
            self._is_offline
            and draft.is_on_hub
            and not (self.keeps_cache or draft.get("source.cacheClaimName"))
        ):
            draft.wont_start.append("the hub is offline, and the volume with its cache isn't carried over")
        variables = {each["name"]: str(each.get("value", "")) for each in draft.get("pod.env") or ()}
        texts = [draft.get("model"), *(draft.get("engine.extraArgs") or ())]
        mounted = [PurePosixPath(each["mountPath"]) for each in draft.get("pod.volumeMounts") or ()]
        ours = [
            PurePosixPath("/tmp"),
            PurePosixPath("/dev/shm"),
            *[_OUR_CACHE] * bool(draft.get("source.cacheClaimName")),
        ]
        is_root = draft.get("pod.securityContext.runAsUser") == 0
        for name, text in (*(("", each) for each in texts), *variables.items()):
            for path in map(PurePosixPath, _paths_in([text])):
                is_mounted = any(map(path.is_relative_to, mounted + ours * bool(name)))
                if (lost := self._mount_of(str(path))) and not is_mounted:
                    draft.wont_start.append(f"{path} is on volume {lost['name']}, which isn't carried over")
                elif path.is_relative_to("/root") and not is_root:
                    draft.wont_start.append(
                        f"only root can reach {path}; move it, or set pod.securityContext.runAsUser: 0"
                    )
                elif _WRITTEN_TO.fullmatch(name) and not is_mounted:
                    draft.to_check.append(
                        f"{name} is {path}, which is read-only; mount an emptyDir if vLLM writes there"
                    )

    def _point_at(self, hub: PurePosixPath, draft: Draft) -> None:
        if hub != _OUR_CACHE / "huggingface/hub":
            name, folder = ("HF_HOME", hub.parent) if hub.name == "hub" else ("HF_HUB_CACHE", hub)
            draft.extend("pod.env", [{"name": name, "value": str(folder)}], "the hub's cache")

    def _lone_claim(self, path: str, *, other: str) -> tuple[str | None, Object]:
        """The claim that holds the path, if nothing else needs it."""
        mount, beside = self._mount_of(path) or {}, self._mount_of(other) or {}
        name = mount.get("name")
        uses = sum(each["name"] == name for each in self._mounts)
        is_in_the_way = any(
            each is not mount and each["mountPath"] in ("/cache", "/model") for each in self._mounts
        )
        if (
            name in self._needed
            or name == beside.get("name")
            or uses != 1
            or is_in_the_way
            or "subPathExpr" in mount
        ):
            return None, mount
        return (self._volumes.get(name, {}).get("persistentVolumeClaim") or {}).get("claimName"), mount

    def _mount_of(self, path: str) -> Object | None:
        holding = [each for each in self._mounts if PurePosixPath(path).is_relative_to(each["mountPath"])]
        return max(holding, key=lambda each: len(each["mountPath"]), default=None)


def _within(mount: Object, path: str) -> PurePosixPath:
    return PurePosixPath(mount.get("subPath", "")) / PurePosixPath(path).relative_to(mount["mountPath"])


def _paths_in(texts: Iterable[str]) -> Iterator[str]:
    return (path for text in texts for path in _PATH.findall(text))


def _hub_folder(download_dir: str | None, variables: Mapping[str, str]) -> str:
    caches = variables.get("XDG_CACHE_HOME") or f"{variables.get('HOME', '/root')}/.cache"
    named = download_dir or variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE")
    return named or f"{variables.get('HF_HOME') or f'{caches}/huggingface'}/hub"
