"""The faults, and the seeded plan of which strikes which back end, and when."""

import random
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice

import psutil

from benchmarks.soak.attached import attached_engine
from benchmarks.soak.history import Ending
from benchmarks.soak.judge import LEASE_OVER_SECONDS
from benchmarks.soak.sites import NAME, is_alive
from setpoint_engine.core.wire import is_probe

_ANY_FAILURE = (Ending.ERROR, Ending.BROKEN)


def kill_engine(rig, fault, chance):
    engine = _aim(rig, fault, "engine", chance)
    fault.engine = engine.url
    _kill(rig, engine)


def freeze_engine(rig, fault, chance):
    engine = _aim(rig, fault, "engine", chance)
    fault.engine = engine.url
    with _frozen(engine):
        caught = list(rig.load.open.copy().values())
        time.sleep(chance.choice((2, 5, 25)))
        if chance.random() < 0.7:  # they must end without its help
            rig.until(lambda: all(each.end for each in caught), "requests to leave a frozen engine")


def kill_gateway(rig, fault, chance):
    fault.gateway = (Ending.BROKEN,)  # its successor has no excuse for an error
    _kill(rig, _aim(rig, fault, "gateway", chance))


def freeze_gateway(rig, fault, chance):
    fault.gateway = _ANY_FAILURE
    with _frozen(_aim(rig, fault, "gateway", chance)):
        time.sleep(chance.choice((2, 8, 25)))
    time.sleep(1)  # for its timeouts to fire


def kill_operator(rig, fault, chance):
    operator, members = _aim(rig, fault, "operator", chance), rig.site.members()
    _kill(rig, operator)
    if rig.site.name == "local":  # by design, what `setpoint up` runs stops with it
        fault.gateway = _ANY_FAILURE
        rig.site.up.wait()
        rig.until(lambda: not any(is_alive(each.process) for each in members), "its children to stop")
        rig.site.start()
    rig.await_operator()


def freeze_operator(rig, fault, chance):
    """In the middle of a trial, for longer than its lease."""
    while not fault.unrenewed:
        if not rig.is_on_trial():
            rig.undo_tuning()
            rig.until_tuner(rig.is_on_trial, "a trial")
        (operator,) = rig.members("operator")
        with _frozen(operator):
            fault.struck_at = time.monotonic()
            time.sleep(1)
            if rig.is_on_trial():
                time.sleep(LEASE_OVER_SECONDS)
                rig.until(lambda: _has_looked_at_all(rig), "the engines to answer")
                fault.unrenewed = fault.struck_at, time.monotonic()
    rig.await_operator()


def restart_api_server(rig, fault, chance):
    rig.load.open_long_streams()
    rig.site.cluster.plane.restart_api_server()
    rig.await_operator()


def fill_disk(rig, fault, chance):
    """An engine dies meanwhile, and must be replaced though nothing can be written."""
    with rig.site.disk.full(lambda: [member.process for member in rig.site.members()]):
        time.sleep(chance.choice((3, 10, 40)))
        kill_engine(rig, fault, chance)
        rig.until(rig.is_serving, "a new engine to serve while the disk is full")


def edit_knobs(rig, fault, chance):
    rig.undo_tuning()


def edit_replicas(rig, fault, chance):
    """And a tenant's weight. None of it may cost a request, or a promoted knob."""
    rig.weight = chance.randint(1, 9)
    rig.edit(replicas=3)
    rig.recover()
    rig.load.open_long_streams()
    rig.edit(replicas=2)


def roll_engines(rig, fault, chance):
    old = rig.members("engine")
    rig.edit(engine={"maxModelLen": rig.spec["engine"]["maxModelLen"] + 1})
    rig.until(lambda: not any(is_alive(each.process) for each in old), "the old engines to stop")


def fail_canary(rig, fault, chance):
    """It refuses every request as too long, and the stable engines must take each over."""
    length = rig.spec["engine"]["maxModelLen"]
    assert rig.canary(maxModelLen=16) == "RolledBack", "a canary that serves nothing was promoted"
    rig.edit(engine={"maxModelLen": length}, rollout={"canary": None})


def try_canary(rig, fault, chance):
    """It is as good as the stable engines, but a busy machine may slow it, so either verdict will do."""
    old, slo = rig.members("engine"), rig.spec["slo"]
    rig.edit(slo=dict.fromkeys(slo, "60s"))  # a verdict needs the fewest requests where none misses
    rig.canary(maxModelLen=rig.spec["engine"]["maxModelLen"] + 1)
    rig.edit(rollout={"canary": None}, slo=slo)
    rig.until(lambda: not any(is_alive(each.process) for each in old), "the old engines to stop")


def swap_adapters(rig, fault, chance):
    """Each is removed under streams that use it."""
    for _ in range(3):
        name = f"adapter-{chance.randrange(10**6)}"
        rig.edit(adapters=[{"name": name, "model": f"{rig.spec['model']}-adapter"}])
        rig.until(lambda name=name: name in rig.models(), "the adapter to be listed")
        rig.load.open_long_streams(name, count=2)
        rig.edit(adapters=[])
        rig.until(lambda name=name: name not in rig.models(), "the adapter to go")


def send_bad_requests(rig, fault, chance):
    rig.load.open_long_streams()
    rig.load.send_bad_requests()


def hang_up(rig, fault, chance):
    rig.load.hang_up()


def interrupt_probe(rig, fault, chance):
    """By users who come back, by a dead operator, or not at all."""
    slo, how = rig.spec["slo"], chance.choice(("users", "operator", "nothing"))
    rig.edit(slo=dict.fromkeys(slo, "300ms"))
    rig.load.is_paused = True
    fault.probe_asked_at = time.monotonic()
    probing = rig.start("probe", NAME, "--minutes=0.1")
    rig.until(lambda: any(map(is_probe, rig.leases())) or probing.poll() is not None, "a replica to be lent")
    assert probing.poll() is None, probing.communicate()
    rig.load.is_paused = how != "users"
    if how == "operator":
        kill_operator(rig, fault, chance)
    probing.communicate()
    rig.history.probes.append(f"{'measured' if probing.returncode == 0 else 'cut short'} after {how}")
    rig.until(lambda: not any(map(is_probe, rig.leases())), "the replica to be given back")
    rig.load.is_paused = False
    rig.edit(slo=slo)


def restart_store(rig, fault, chance):
    """No request may notice, and the ledger must count what was served meanwhile, once."""

    def send():
        rig.load.send_audited(count := 4, tokens := chance.randint(8, 24))
        rig.tokens_audited += count * tokens

    send()
    rig.site.store.stop()
    send()
    time.sleep(chance.choice((1, 5, 20)))
    rig.site.store.start()
    send()
    rig.until(lambda: rig.audited_tokens() >= rig.tokens_audited, "the ledger to catch up")
    assert (counted := rig.audited_tokens()) == rig.tokens_audited, (
        f"{counted} of {rig.tokens_audited} tokens"
    )


def orphan_attached_engine(rig, fault, chance):
    """An LLMTuner's operator dies in mid-trial. The next one tunes the engine, and then lets it go."""
    with attached_engine(rig) as engine:
        rig.until(lambda: engine.report()["lease"], "a trial on the attached engine")
        kill_operator(rig, fault, chance)
        rig.until(engine.is_tuned, lambda: f"the attached engine to be tuned: {engine.status().tuning}")


# Each list is about as long to run as the other, and together they hold each kind once.
_FIRST = {
    "local": [
        fill_disk,
        freeze_engine,
        kill_operator,
        freeze_gateway,
        try_canary,
        swap_adapters,
        hang_up,
        edit_knobs,
        send_bad_requests,
        interrupt_probe,
    ],
    "cluster": [
        freeze_operator,
        restart_api_server,
        kill_engine,
        kill_gateway,
        roll_engines,
        fail_canary,
        edit_replicas,
        restart_store,
        orphan_attached_engine,
    ],
}
_ONLY_ON = {fill_disk: "local"} | dict.fromkeys(
    (restart_api_server, restart_store, orphan_attached_engine), "cluster"
)
KINDS = [kind for kinds in _FIRST.values() for kind in kinds]
ENDS_PROCESSES = {
    fill_disk,
    kill_engine,
    kill_gateway,
    kill_operator,
    freeze_operator,
    roll_engines,
    try_canary,
    interrupt_probe,
    orphan_attached_engine,
}


def plan(seed, count, seconds):
    """(second, fault) pairs for each back end. No kind comes again on one before all others have come."""
    chance, plans = random.Random(seed), {}
    for index, (site, first) in enumerate(_FIRST.items()):
        others = [kind for kind in KINDS if kind not in first and _ONLY_ON.get(kind, site) == site]
        order = chance.sample(first, len(first)) + chance.sample(others, len(others))
        share = (count + 1 - index) // 2
        kinds = enumerate(islice(cycle(order), share))
        plans[site] = [((slot + chance.random() / 2) * seconds / share, kind) for slot, kind in kinds]
    return plans


def _aim(rig, fault, role, chance):
    member = chance.choice(rig.members(role))
    rig.watch.look()
    rig.load.open_long_streams()
    fault.struck_at = time.monotonic()
    return member


def _kill(rig, member):
    member.process.kill()
    rig.until(lambda: not is_alive(member.process), f"the {member.role} to die")


@contextmanager
def _frozen(member):
    member.process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):  # its supervisor has replaced it
            member.process.resume()


def _has_looked_at_all(rig):
    before = len(rig.history.engines)
    rig.watch.look()
    return {look.url for look in rig.history.engines[before:]} == {each.url for each in rig.members("engine")}
