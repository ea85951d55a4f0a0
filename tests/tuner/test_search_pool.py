import os
import time
from functools import partial

import pytest

from setpoint_tuner.live.pool import SearchPool


@pytest.fixture
def pool():
    yield (pool := SearchPool(1))
    pool.close()


def test_it_runs_elsewhere_outlives_a_dead_worker_and_closes_at_once(pool):
    assert pool.submit(os.getpid).result() != os.getpid()
    assert pool.submit(partial(os._exit, 1)).exception()
    assert pool.submit(partial(abs, -2)).result() == 2
    endless = pool.submit(partial(time.sleep, 10**6))
    pool.close()
    assert endless.done()


def test_a_worker_gets_only_idle_time_unless_its_job_is_urgent(pool):
    idle, urgent = (pool.submit(os.getpid, is_urgent=each).result() for each in (False, True))
    assert (os.sched_getscheduler(idle), os.getpriority(os.PRIO_PROCESS, idle)) == (os.SCHED_IDLE, 19)
    assert os.getsid(idle) == idle
    assert os.getpriority(os.PRIO_PROCESS, urgent) == os.getpriority(os.PRIO_PROCESS, 0)
