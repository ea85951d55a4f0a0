"""Reads the records of the engines that an LLMTuner is attached to, which have no gateway of ours."""

from base64 import b64decode
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from setpoint_cli.clients.gateways import UNREACHABLE, get_from_pod
from setpoint_cli.clients.resources import Resource
from setpoint_cli.support import CommandError, explained
from setpoint_engine.core.records import PAST_ALL_STEPS, EngineReport
from setpoint_operator.control.backend import StalledError
from setpoint_operator.importing.attaching import SECRET_SUFFIX, TOKEN_KEY
from setpoint_operator.kube import target
from setpoint_operator.kube.client.api import connect, path_of
from setpoint_operator.local.gateway import TOKEN_FILE
from setpoint_operator.manifest import ManifestError, parse_tuner_spec
from setpoint_operator.spec.tuner import TargetRef
from setpoint_tuner.load.run import open_session
from setpoint_tuner.offline.records import REPORT, RecordsError, read_report


async def read_attached(tuner: Resource, state_dir: Path, namespace: str | None) -> list[EngineReport]:
    name = tuner["metadata"]["name"]
    with explained(ManifestError, StalledError, RecordsError):
        spec = parse_tuner_spec(tuner["spec"])
        try:
            if namespace and spec.target_ref:
                return await _from_pods(name, namespace, spec.target_ref)
            async with open_session((state_dir / name / TOKEN_FILE).read_text(), patience=30) as session:
                return [await read_report(session, url, PAST_ALL_STEPS) for url in spec.endpoints or ()]
        except (*UNREACHABLE, OSError) as error:
            raise CommandError(f"an engine of {name} didn't give its records: {error!s:.200}") from None


async def _from_pods(name: str, namespace: str, reference: TargetRef) -> list[EngineReport]:
    async with connect() as api, aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=15)) as session:
        if not (secret := await api.get(path_of("v1", "Secret", namespace, name + SECRET_SUFFIX))):
            raise CommandError(f"{name} has no Secret yet; `setpoint status` says why")
        token, reports = b64decode(secret["data"][TOKEN_KEY]).decode(), []
        for engine in (await target.find(api, namespace, name, reference)).engines:
            if engine.ready and engine.url and (url := urlsplit(engine.url)).port:
                metadata = {"name": engine.name.partition(":")[0], "namespace": namespace}
                pod, query = (
                    {"metadata": metadata, "status": {"podIP": url.hostname}},
                    {"steps": str(PAST_ALL_STEPS)},
                )
                answer = await get_from_pod(api, session, pod, token, "/admin/records", query, url.port)
                reports.append(REPORT.validate_python(answer))
        return reports
