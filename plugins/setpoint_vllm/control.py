"""Answers admin requests, on a thread of its own so that a long step delays none of them."""

import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.lease import ClaimedError, KnobsInForce, Lease
from setpoint_engine.core.records import Claimed, FixedKnobs
from setpoint_engine.core.wire import MEDIA_BODY_BYTES, Load
from setpoint_vllm.channel import STILL_RUNNING, Call, Reply, error, reply
from setpoint_vllm.limits import capacity_of, starting_knobs
from setpoint_vllm.recorder import Recorder

logger = logging.getLogger("vllm.setpoint")


class Control:
    def __init__(
        self,
        config: SchedulerConfig,
        description: tuple[str, str],
        knobs: Knobs,
        kv_usage: Callable[[], float],
        clock: Callable[[], float],
    ) -> None:
        self.recorder = Recorder(config.pipeline_stages)
        self.blocks = config.memory.blocks(knobs)
        self.fault: str | None = None  # why it has stopped recording
        self._config, self._description = config, description
        self._changing = threading.Lock()  # several of vLLM's HTTP processes may call
        self._kv_usage = kv_usage
        self._clock = clock
        self._knobs = KnobsInForce(knobs, knobs, clock())

    @property
    def knobs(self) -> KnobsInForce:
        """A lease needs no timer, since each step asks."""
        return self._knobs.at(self._clock())

    def answer(self, call: Call) -> Reply:
        if self.fault:
            return reply(FixedKnobs(self.fault, self.knobs.current, self._config.capacity), 501)
        try:
            return self._route(call)
        except ClaimedError as refusal:
            return error(409, str(refusal))
        except (RequestError, SettingError) as refusal:
            return error(400, str(refusal))

    def _route(self, call: Call) -> Reply:
        match call.method, call.path:
            case "GET", "/ready":
                return reply(self._load(call))
            case "GET", "/admin/knobs":
                return reply(self.knobs.current.by_name())
            case "PATCH", "/admin/knobs":
                with self._changing:
                    self.knobs.check_holder(call.query)
                    knobs = self._set_knobs(_changes_in(call.body), Lease.asked_by(call.query))
                return reply(knobs.by_name())
            case "PUT", "/admin/claim":
                with self._changing:
                    self._knobs = claimed = self.knobs.claimed(call.query, self._clock())
                assert claimed.claim
                return reply(Claimed(claimed.claim.own_knobs, self._config.capacity, *self._description))
            case "GET", "/admin/records":
                still_open, now = self.recorder.still_open(), self._clock()
                return reply(self.recorder.report(call.query, self._config, self.knobs, still_open, now))
            case "POST", "/shed":
                self.recorder.were_shed([self._clock() - age for age in json.loads(call.body)])
                return reply({})
            case "GET", "/admin/usage":
                return self._usage(call.query.get("request", ""))
        return error(404, f"{call.method} {call.path}: Not Found")

    def _set_knobs(self, changes: dict[str, Any], lease: Lease | None) -> Knobs:
        before = self.knobs
        knobs, share = before.current.updated(changes), before.current.gpu_memory_utilization
        if knobs.gpu_memory_utilization != share:
            raise SettingError(f"{Knob.MEMORY} is set when vLLM starts, and this one has {share}")
        try:
            self._config.check(knobs)
        except SettingError as refusal:
            raise SettingError(f"{refusal}; engine.capacity sets what vLLM starts with") from None
        self._knobs = before.set(knobs, lease, self._clock())
        if knobs != before.current:
            logger.info("Knobs%s: %s", " on trial" if lease else "", knobs)
        return knobs

    def _load(self, call: Call) -> Load:
        knobs, requests = self.knobs.current, self.recorder.progress()
        return Load(
            gateway_only=call.gateway_only,
            max_num_seqs=knobs.max_num_seqs,
            token_budget=knobs.max_num_batched_tokens,
            prefill_tokens_per_second=self.recorder.prefill_rate.value,
            kv_tokens=self.blocks * self._config.memory.block_size,
            kv_usage=self._kv_usage(),
            is_short_of_memory=self.recorder.is_short_of_memory and bool(requests),
            requests=requests,
            sends_usage=False,
            most_body_bytes=MEDIA_BODY_BYTES,
            lent_until_crowd=call.lent_until_crowd,
        )

    def _usage(self, trace_id: str) -> Reply:
        if trace_id and self.recorder.is_open(trace_id):
            return error(STILL_RUNNING, "that request is still running")
        usage = self.recorder.usage_of(trace_id) if trace_id else None
        return reply(usage._asdict()) if usage else error(404, "no recent request had that X-Request-Id")


def fixed_knobs_reply(config: Any, why: str) -> Reply:
    """For a vLLM that serves at the knobs that it started with."""
    try:
        return reply(FixedKnobs(why, starting_knobs(config), capacity_of(config)), 501)
    except Exception:  # its settings have changed too
        return reply(FixedKnobs(why, Knobs(), Capacity()), 501)


def _changes_in(body: bytes) -> dict[str, Any]:
    try:
        changes = json.loads(body)
    except (ValueError, RecursionError):
        changes = None
    if not isinstance(changes, dict):
        raise RequestError('the body must be a JSON object of knobs, such as {"maxNumSeqs": 32}')
    return changes
