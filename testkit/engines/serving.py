"""Real engines inside the test's process: stepped by hand, or served on a socket."""

import http.client
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from setpoint_engine.core.knobs import Knob
from setpoint_engine.server.app import build_engine
from setpoint_engine.server.bodies.generation import CompletionBody
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.jobs.building import JobBuilder
from setpoint_engine.server.serve import Server
from setpoint_engine.server.settings import EngineSettings
from setpoint_engine.server.sharing.caller import Caller
from testkit.processes import ADMIN_TOKEN, wait_for


def make_engine(model, *, seqs=None, budget=None, chunk=None, memory=None, drafts=None, **settings):
    knobs = {Knob.SEQUENCES: seqs, Knob.BUDGET: budget, Knob.CHUNK: chunk, Knob.MEMORY: memory}
    knobs[Knob.SPECULATION] = drafts
    # The test's process holds more than an engine's would, so the default budget might not fit it.
    defaults = {"admin_token": ADMIN_TOKEN, "memory_limit": 8 << 30, "served_model_names": ("tiny",)}
    return build_engine(EngineSettings(model=str(model), knobs=knobs, **defaults | settings))


def finish(work):
    while True:
        try:
            next(work)
        except StopIteration as stop:
            return stop.value


def submit(engine, caller=None, **fields):
    body = CompletionBody.model_validate({"temperature": 0, "ignore_eos": True} | fields)
    job = finish(JobBuilder(engine.model, engine.dialect, caller=caller or Caller()).completion(body))
    engine.steps.submit(job.families)
    return job.generations


def run_until_idle(engine):
    return list(iter(lambda: engine.steps.turn().step, None))


def output_of(generation):
    return generation.request.tokens[generation.request.prompt_length :]


def generate(engine, requests):
    """Runs the requests together. Returns each one's tokens, and the steps."""
    generations = [submit(engine, **fields)[0] for fields in requests]
    steps = run_until_idle(engine)
    return [output_of(generation) for generation in generations], steps


@dataclass
class Http:
    """A plain client, for what the `openai` one hides or refuses to send."""

    url: str
    admin_token: str = field(default=ADMIN_TOKEN, kw_only=True)

    @property
    def openai(self):
        return OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)

    def send(self, method, path, body=None, *, token=None, headers=None):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        key = {"Authorization": f"Bearer {token}"} if token else {}
        connection.request(method, path, data, {"Content-Type": "application/json"} | key | (headers or {}))
        return connection

    def call(self, method, path, body=None, *, token=None, headers=None):
        connection = self.send(method, path, body, token=token, headers=headers)
        try:
            response = connection.getresponse()
            response.text = response.read().decode()
        finally:
            connection.close()
        response.json = json.loads(response.text) if response.text.startswith("{") else None
        return response

    def complete(self, **fields):
        return self.call("POST", "/v1/completions", {"prompt": "Hello", "temperature": 0} | fields)

    def set_knobs(self, query="", **knobs):
        return self.call("PATCH", f"/admin/knobs{query}", knobs, token=ADMIN_TOKEN)

    def knobs(self):
        return self.call("GET", "/admin/knobs", token=ADMIN_TOKEN).json

    def adapters(self):
        return {
            each["name"]: each
            for each in json.loads(self.call("GET", "/admin/adapters", token=ADMIN_TOKEN).text)
        }

    def set_adapters(self, **sources):
        """Returns each one's state, once none is loading."""
        wanted = [{"name": name, "model": str(source)} for name, source in sources.items()]
        assert self.call("PUT", "/admin/adapters", wanted, token=ADMIN_TOKEN).status == 200
        wait_for(
            lambda: all(each["state"] != "Loading" for each in self.adapters().values()),
            "adapters",
            seconds=300,
        )
        return {name: each["state"] for name, each in self.adapters().items()}

    def samples(self):
        families = text_string_to_metric_families(self.call("GET", "/metrics", token=self.admin_token).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"there is no series {name} {labels}"
        return sum(values)

    def load(self):
        return tuple(
            map(
                self.metric,
                ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"),
            )
        )


@dataclass
class Served(Http):
    engine: Engine
    thread: threading.Thread


@contextmanager
def serving(model, **settings):
    engine = make_engine(model, **settings)
    server, listener = Server(engine), socket.create_server(("127.0.0.1", 0))
    thread = threading.Thread(target=server.run, args=([listener],))
    served = Served(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, thread)
    thread.start()
    try:
        wait_for(lambda: server.started, "the server to start")
        yield served
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


class Gate:
    """Lets an engine's steps through only when the test says so."""

    def __init__(self, engine):
        self._permits, self._is_open = threading.Semaphore(0), False
        self.arrivals = 0
        forward = engine.model.decoder.forward

        def gated(*arguments):
            self.arrivals += 1
            if not self._is_open:
                self._permits.acquire(timeout=60)
            return forward(*arguments)

        engine.model.decoder.forward = gated

    def allow(self, steps):
        self._permits.release(steps)

    def open(self):
        self._is_open = True
        self._permits.release()
