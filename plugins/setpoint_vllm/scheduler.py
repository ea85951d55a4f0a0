"""vLLM's own scheduler, with its limits set before each step and what it did recorded after."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

from setpoint_vllm import channel
from setpoint_vllm.allocations import Allocations
from setpoint_vllm.compatibility import (
    can_tag_requests,
    plugin_fault,
    stock_scheduler,
    vllm_version,
    why_not_tunable,
)
from setpoint_vllm.control import Control, fixed_knobs_reply
from setpoint_vllm.limits import Floors, Limits, description_of, scheduler_config, starting_knobs
from setpoint_vllm.recorder import Crowd, Track

logger = logging.getLogger("vllm.setpoint")


def build_scheduler(*, vllm_config: Any, clock: Callable[[], float] = time.monotonic, **settings: Any) -> Any:
    """What `--scheduler-cls` names. vLLM only calls it, so it needn't be a class."""
    config = _own_copy(vllm_config)
    if scheduler := _tuned(vllm_config, config, clock, settings):
        return scheduler
    if not can_tag_requests():  # tenants would share it
        config.cache_config.enable_prefix_caching = False
    try:
        _fix_knobs(config)
    except Exception:
        logger.exception("The promoted knobs can't be set, so vLLM keeps its own")
    return stock_scheduler(vllm_config)(vllm_config=config, **settings)


def build_attached_scheduler(*, vllm_config: Any, **settings: Any) -> Any:
    """Where it can't be tuned, it is left as it would have been."""
    tuned = _tuned(vllm_config, _own_copy(vllm_config), time.monotonic, settings)
    return tuned or stock_scheduler(vllm_config)(vllm_config=vllm_config, **settings)


def _own_copy(config: Any) -> Any:
    """The model runner may share these settings, and must keep the capacity."""
    config = copy(config)
    config.scheduler_config, config.cache_config = copy(config.scheduler_config), copy(config.cache_config)
    return config


def _tuned(shared: Any, config: Any, clock: Callable[[], float], settings: dict[str, Any]) -> Any:
    if not (why := why_not_tunable(config)):
        stock = stock_scheduler(shared)
        scheduler = type(f"Tuned{stock.__name__}", (Tuned, stock), {})(vllm_config=config, **settings)
        try:
            scheduler.attach(shared, settings.get("kv_cache_config"), settings.get("block_size"), clock)
            channel.listen(config, scheduler.control.answer)
            return scheduler
        except Exception as error:
            why = plugin_fault(error)
            channel.listen(config, lambda _: fixed_knobs_reply(shared, str(why)))
    logger.warning("Tuning is off, because %s.", why)
    return None


def _fix_knobs(config: Any) -> None:
    """Through the settings that vLLM's flags have, and nothing private."""
    knobs, settings, floors = starting_knobs(config), config.scheduler_config, Floors.of(config)
    limits = floors.limits(knobs, knobs.max_num_seqs, image=floors.most_tokens * floors.keeps_images_whole)
    settings.max_num_seqs, settings.long_prefill_token_threshold = limits.sequences, limits.chunk
    if hasattr(settings, "max_num_scheduled_tokens"):
        settings.max_num_scheduled_tokens = limits.budget
    else:
        settings.max_num_batched_tokens = limits.budget
    logger.info("Knobs: %s", knobs)


class Tuned:
    """Mixed into whichever scheduler vLLM chose. Signatures differ between versions, so they pass through."""

    running: list[Any]
    requests: dict[str, Any]
    kv_cache_manager: Any
    scheduler_config: Any
    max_num_scheduled_tokens: int

    def attach(self, config: Any, cache: Any, block_size: int, clock: Callable[[], float]) -> None:
        knobs = starting_knobs(config)
        cuts_at_blocks = getattr(self, "need_mamba_block_aligned_split", False)
        self._floors, self._clock = Floors.of(config, cuts_at_blocks=cuts_at_blocks), clock
        twins = scheduler_config(config, cache, block_size, self._floors)
        self.control = Control(
            twins, description_of(config), knobs, lambda: self.kv_cache_manager.usage, clock
        )
        self._allocations = Allocations(self.kv_cache_manager)
        dtype = str(config.model_config.dtype).removeprefix("torch.")
        device = config.device_config.device_type
        logger.info(
            "Loaded %s in %s on %s, by vLLM %s.", config.model_config.model, dtype, device, vllm_version()
        )
        logger.info("Knobs: %s", knobs)

    def add_request(self, request: Any, *arguments: Any, **options: Any) -> Any:
        with self._recording():
            waited = max(0, time.time() - request.arrival_time)  # in HTTP, and for the last step to end
            self.control.recorder.arrived(request, self._clock() - waited, self.control.knobs.revision)
        return super().add_request(request, *arguments, **options)  # type: ignore[misc]

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        knobs, start = self.control.knobs, self._clock()
        self._obey(limits := self._floors.limits(knobs.current, len(self.running), self._largest_image()))
        allocations, displacer = (
            self._allocations,
            self._displacer(is_full=len(self.running) >= limits.sequences),
        )
        allocations.begin_step(refuse_first=displacer is not None)
        plan = super().schedule(*arguments, **options)  # type: ignore[misc]
        with self._recording():
            if displacer:  # a KV connector spares a request that is in flight, so it may take another step
                displacer.tries_to_displace = 0 if plan.preempted_req_ids else displacer.tries_to_displace - 1
            blocks = round(self.kv_cache_manager.usage * self.control.blocks)
            crowd = Crowd(blocks, len(self.running), allocations.has_failed)
            self.control.recorder.scheduled(plan, limits, knobs, crowd, start)
        return plan

    def update_from_output(self, plan: Any, *arguments: Any, **options: Any) -> Any:
        by_client = super().update_from_output(plan, *arguments, **options)  # type: ignore[misc]
        with self._recording():
            outputs = chain.from_iterable(each.outputs for each in by_client.values())
            self.control.recorder.completed(plan, outputs, self.control.knobs.revision, self._clock())
        return by_client

    def finish_requests(self, *arguments: Any, **options: Any) -> Any:
        finished = super().finish_requests(*arguments, **options)  # type: ignore[misc]
        with self._recording():
            self.control.recorder.sweep_finished(self.control.knobs.revision, self._clock())
        return finished

    def _largest_image(self) -> int:
        if not self._floors.keeps_images_whole:
            return 0
        unread = (
            each for each in self.requests.values() if each.num_computed_tokens < each.num_prompt_tokens
        )
        return max((item.mm_position.length for each in unread for item in each.mm_features or ()), default=0)

    def _obey(self, limits: Limits) -> None:
        has_own_limit = hasattr(self, "max_num_active_reqs")  # from 0.32
        setattr(self, "max_num_active_reqs" if has_own_limit else "max_num_running_reqs", limits.sequences)
        settings = self.scheduler_config
        if (self.max_num_scheduled_tokens, settings.long_prefill_token_threshold) != (
            limits.budget,
            limits.chunk,
        ):
            self.max_num_scheduled_tokens, settings.long_prefill_token_threshold = limits.budget, limits.chunk
            # A prompt could now take what it has been leaving to the streams that are behind it.
            self.running.sort(key=lambda request: request.num_computed_tokens < request.num_tokens - 1)

    def _displacer(self, *, is_full: bool) -> Track | None:
        """Rather than wait, a request takes the place of one with a worse priority.

        vLLM preempts its worst request when an allocation fails, so the step's first one is made to.
        """
        recorder, is_by_priority = (
            self.control.recorder,
            getattr(self.scheduler_config, "policy", "") == "priority",
        )
        if not ((is_full or recorder.is_short_of_memory) and is_by_priority and self.running):
            return None
        worst = max([request.priority for request in self.running])
        better = (each for each in recorder.tracks.values() if each.request.priority < worst)
        return next((each for each in better if each.tries_to_displace and each.is_queued), None)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A fault of ours must not stop the serving."""
        try:
            yield
        except Exception as error:
            if not self.control.fault:
                logger.exception("Tuning is off, because the plugin failed")
                self.control.fault = plugin_fault(error)
        if self.control.fault:
            self.control.recorder.forget_open_work()
