"""Puts an engine together from its settings, and the FastAPI app around it."""

import logging
import time
from functools import partial

from fastapi import FastAPI

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Knob
from setpoint_engine.core.memory import MIB, MemoryPlan
from setpoint_engine.core.rationing import Rationing
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.lending import lendable
from setpoint_engine.model.drafting import Drafter
from setpoint_engine.model.drafting.draft_model import ModelDrafter
from setpoint_engine.model.drafting.loading import load_draft, open_draft
from setpoint_engine.model.drafting.ngram import NgramDrafter
from setpoint_engine.model.loading.checkpoint import Checkpoint
from setpoint_engine.model.loading.model import LoadedModel, load_model
from setpoint_engine.model.memory.host import read_host_limits
from setpoint_engine.model.memory.host_sizing import build_runner, most_blocks, plan_memory
from setpoint_engine.server.engine import Engine
from setpoint_engine.server.errors import HANDLED, respond_to_error
from setpoint_engine.server.metrics import Metrics
from setpoint_engine.server.routes.admin import AdminRoutes
from setpoint_engine.server.routes.auth import BearerAuth
from setpoint_engine.server.routes.openai import OpenAiRoutes
from setpoint_engine.server.settings import EngineSettings
from setpoint_engine.server.step_loop import StepLoop
from setpoint_engine.tracing import traced

logger = logging.getLogger(__name__)


def build_engine(settings: EngineSettings) -> Engine:
    knobs = settings.starting_knobs()  # before a load that may take minutes
    host = read_host_limits()
    threads = settings.threads or host.threads
    checkpoint = Checkpoint(settings.model, settings.revision)
    draft_checkpoint = open_draft(settings.speculation, checkpoint)
    model = load_model(
        checkpoint,
        dtype=settings.dtype,
        kernels=settings.kernels,
        max_model_len=settings.max_model_len,
        threads=threads,
        device=settings.device,
        ranks=settings.tensor_parallel_size,
        quantization=settings.quantization,
    )
    draft = load_draft(draft_checkpoint, model, threads) if draft_checkpoint else None
    measure = partial(
        plan_memory,
        model,
        limit=min(filter(None, (settings.memory_limit, host.memory_bytes)), default=None),
        block_size=settings.block_size,
        max_blocks=settings.max_blocks,
        preemption=settings.preemption,
        swap_bytes=settings.swap_bytes,
        most_sequences=settings.capacity.max_num_seqs,
        draft=draft,
    )
    memory, swap = model.shards.while_starting(measure)
    if not settings.chunked_prefill and settings.knobs.get(Knob.BUDGET) is None:
        if model.max_model_len > (most := settings.capacity.max_num_batched_tokens):
            raise SettingError(f"without chunked prefill, set --max-model-len to at most {most}")
        knobs = knobs.updated({Knob.BUDGET: max(knobs.max_num_batched_tokens, model.max_model_len)})
    config = SchedulerConfig(
        memory=memory,
        max_model_len=model.max_model_len,
        capacity=settings.capacity,
        admission=settings.admission,
        swap=swap,
        chunked_prefill=settings.chunked_prefill,
        prefix_caching=settings.prefix_caching,
        # A draft starts from the last token, so it can't be planned before that is drawn.
        schedules_ahead=model.shards.local.queues_work and not settings.speculation,
        window=model.window,
        long_rope_after=model.long_rope_after,
        experts=model.shape.experts,
        experts_per_token=model.shape.experts_per_token,
    )
    rationing = Rationing(time.monotonic)
    scheduler = Scheduler(config, knobs, rationing)
    metrics = Metrics(settings.names[0], config, speculates=bool(settings.speculation))

    dtype, blocks = str(model.dtype).removeprefix("torch."), memory.blocks(knobs)
    logger.info(
        "Loaded %s in %s on %s. Kernels: %s, %d threads%s.",
        settings.model,
        dtype,
        model.shards.local.device.name,
        model.decoder.description,
        threads,
        f", {len(model.shards)} ranks" if model.shards.followers else "",
    )
    logger.info(
        "KV cache: %d blocks of %d tokens, within %d MiB.",
        blocks,
        memory.block_size,
        memory.total_bytes // MIB,
    )
    logger.info("Knobs: %s", knobs)
    if (longest := config.longest_request(knobs)) < model.max_model_len:
        logger.warning(
            "The KV cache limits a request to %d tokens, of the model's %d.", longest, model.max_model_len
        )
    runner, drafter = build_runner(model, memory, swap, threads), _drafter(settings, model, draft, memory)
    engine = Engine(
        settings, model, StepLoop(scheduler, runner, metrics, drafter), metrics, checkpoint.commit
    )
    if calls := engine.dialect.shows_tools and engine.dialect.calls:
        logger.info("Tool calls start with %s.", " or ".join(calls.markers))
    if thinking := engine.dialect.thinking:
        logger.info("Thinking is returned apart, from between %s and %s.", *thinking)
    return engine


def _drafter(
    settings: EngineSettings, model: LoadedModel, draft: LoadedModel | None, memory: MemoryPlan
) -> Drafter | None:
    if not (speculation := settings.speculation):
        return None
    logger.info("Drafts come from %s.", speculation.model or "n-gram lookup")
    if draft:
        return ModelDrafter(draft, model.shape.vocab_size, memory.block_size, most_blocks(memory))
    return NgramDrafter(speculation.prompt_lookup_min, speculation.prompt_lookup_max)


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(title="Setpoint engine", lifespan=lambda _: engine.running(), openapi_url=None)
    app.include_router(AdminRoutes(engine).router)
    app.include_router(OpenAiRoutes(engine).router)
    app.add_middleware(lendable, lender=engine.lender)
    app.add_middleware(BearerAuth, api_key=engine.settings.api_key, admin_token=engine.settings.admin_token)
    app.add_middleware(traced, model=engine.settings.names[0])
    for kind in HANDLED:
        app.add_exception_handler(kind, respond_to_error)
    return app
