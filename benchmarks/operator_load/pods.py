"""One process that stands in for a node and all of its pods, since 400 real ones fit on no small machine.

Each Pod listens at its own loopback address, and serves the records of a steady, made-up load.
SIGUSR1 gives each a history, longer than an operator with 200 deployments keeps.
"""

import asyncio
import json
import signal
import sys
import time

from aiohttp import web
from kubernetes.aio.dynamic import DynamicClient
from pydantic_core import to_json

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import EngineReport, RequestRecord, StepRecord
from setpoint_engine.core.wire import OutcomeRecord
from setpoint_gateway.config import pod_url
from setpoint_operator.kube.client.api import connect, path_of
from setpoint_operator.kube.objects.common import COMPONENT_LABEL, DEPLOYMENT_LABEL, ENGINE, PORT
from testkit.cluster.process_node import NAME, addresses

HANGS, CRASHES = "hangs", "crashes"
# A request a second. Each takes a prefill step and nine decodes, of 50 ms.
PROMPT, OUTPUT, STEP_SECONDS = 100, 10, 0.05
MOST_REQUESTS, SECONDS_OF_STEPS = 4096, 100  # the operator keeps no more of either
AGEING_SECONDS = 40
CONFIG = SchedulerConfig(MemoryPlan(8 << 30, 1 << 30, 1 << 14, 1 << 18, 1 << 19, 16), max_model_len=4096)


class Deployment:
    def __init__(self):
        self.began, self.engine_url = time.monotonic(), None
        self.knobs, self.revision, self.since, self.lease = Knobs(), 0, self.began, None

    def age(self, seconds):
        """As if it had served for this much longer. Its new start also voids the reader's cursors."""
        self.began -= seconds
        self.since -= seconds

    def unread(self, cursor, most=MOST_REQUESTS):
        """The numbers of the requests that have ended since, and the next cursor."""
        ended = int(time.monotonic() - self.began)
        return range(max(int(cursor), ended - most), ended), ended

    def step(self, request, index):
        start = self.began + request + index * STEP_SECONDS
        return StepRecord(
            start=start,
            seconds=STEP_SECONDS,
            revision=self.revision if start >= self.since else self.revision - 1,
            prefill_tokens=0 if index else PROMPT,
            recomputed_tokens=0,
            decodes=min(index, 1),
            sampled=1,
            context=PROMPT + index if index else PROMPT * PROMPT // 2,
            blocks=7,
            running=1,
            waiting=0,
            preemptions=0,
            held_by=(),
        )

    def records(self, query):
        for_steps, _ = self.unread(query.get("steps", 0), most=SECONDS_OF_STEPS)
        numbers, cursor = self.unread(query.get("requests", 0))
        gaps, latency = (round(STEP_SECONDS * 1000),) * (OUTPUT - 1), OUTPUT * STEP_SECONDS
        requests = [
            RequestRecord(
                f"{n:032}", self.began + n, PROMPT, 0, OUTPUT, STEP_SECONDS, gaps, latency, "length", 0
            )
            for n in numbers
        ]
        steps = [self.step(request, index) for request in for_steps for index in range(OUTPUT)]
        knobs = self.knobs, self.revision, self.since, self.lease
        return EngineReport(
            str(self.began), time.monotonic(), CONFIG, *knobs, steps, cursor, requests, cursor, {}
        )

    def outcomes(self, query):
        numbers, cursor = self.unread(query.get("cursor", 0))
        page = {"instance": str(self.began), "now": time.monotonic(), "cursor": cursor, "open": []}
        return page | {"ready_engines": int(bool(self.engine_url)), "ended": list(map(self.outcome, numbers))}

    def outcome(self, number):
        arrival = self.began + number
        end = arrival + OUTPUT * STEP_SECONDS
        times = {"arrival": arrival, "dispatch": arrival, "first_token": arrival + STEP_SECONDS}
        times |= {"last_token": end, "end": end}
        counts = {"prompt_tokens": PROMPT, "cached_tokens": 0, "output_tokens": OUTPUT}
        return OutcomeRecord(id=f"{number:032}", engine=self.engine_url, ending="ok", **times, **counts)

    def set_knobs(self, values, lease):
        if (knobs := self.knobs.updated(values)) != self.knobs:
            self.knobs, self.revision, self.since = knobs, self.revision + 1, time.monotonic()
        self.lease = lease
        return knobs.by_name()


class Node:
    def __init__(self, api, history):
        self.api, self.history = api, history
        self.deployments, self.addresses = {}, addresses()

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            asyncio.get_running_loop().add_signal_handler(
                signal.SIGUSR1, lambda: tasks.create_task(self.age())
            )
            client = DynamicClient(self.api.connection)
            ours = {"field_selector": f"spec.nodeName={NAME}", "watch": "true", "resource_version": "0"}
            reply = await client.request(
                "GET", path_of("v1", "Pod", None), serialize=False, _request_timeout=3600, **ours
            )
            async for line in reply.content:
                if (event := json.loads(line))["type"] == "ADDED":
                    tasks.create_task(self.start(event["object"]["metadata"]))
            sys.exit(f"the watch of pods has ended, with {event}")

    async def age(self):
        for deployment in list(self.deployments.values()):
            deployment.age(self.history)
            await asyncio.sleep(AGEING_SECONDS / len(self.deployments))

    async def start(self, metadata):
        name, address = metadata["labels"][DEPLOYMENT_LABEL], next(self.addresses)
        deployment = self.deployments.setdefault(name, Deployment())
        is_engine = metadata["labels"][COMPONENT_LABEL] == ENGINE

        async def handle(request):
            if is_engine and name == HANGS:
                await asyncio.Event().wait()
            if request.method == "PATCH":
                answer = deployment.set_knobs(await request.json(), request.query.get("lease"))
            else:
                answer = (deployment.records if is_engine else deployment.outcomes)(request.query)
            return web.Response(body=to_json(answer), content_type="application/json")

        server = web.Server(handle, handler_cancellation=True, access_log=None)
        await asyncio.get_running_loop().create_server(server, address, PORT)
        status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
        if is_engine and name == CRASHES:
            container = {"name": ENGINE, "image": "", "imageID": "", "ready": False, "restartCount": 0}
            status |= {
                "conditions": [],
                "containerStatuses": [container | {"state": {"terminated": {"exitCode": 1}}}],
            }
        elif is_engine:
            deployment.engine_url = pod_url(address, PORT)
        path = path_of("v1", "Pod", metadata["namespace"], metadata["name"])
        await self.api.merge(f"{path}/status", {"status": status})


async def main(history):
    async with connect() as api:
        await Node(api, history).run()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1])))
