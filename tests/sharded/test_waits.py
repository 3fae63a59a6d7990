"""Ranks that wait for another rank's engine, and what all of them know when one engine fails."""

import contextlib
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import qrefit
from tests.http_engine import serving
from tests.refit import scales_in_use
from tests.sharded import trainers
from tests.sharded.trainers import connect, differences
from tests.trainers import engine_scales, logprobs, tokens

RECIPE = qrefit.Recipe("fp8", "nvfp4")
TIMEOUT = 3


def _start_long_request(engine):
    """It lets a sync begin, and then keeps it draining for longer than the trainer's group would wait."""
    local, running = engine._qrefit, threading.Event()

    def run():
        with local.request():
            running.set()
            while local._closed_for != "drain":
                local.between_steps()
                time.sleep(0.001)
            time.sleep(TIMEOUT + 1.5)

    threading.Thread(target=run, daemon=True).start()
    running.wait()


def _long_drain(rank, background):
    group, weights = dist.new_group(), trainers.model(1)
    engine = trainers.reused_engine(RECIPE) if rank == 1 else None
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(serving(engine)).url if engine and background else engine
        link = stack.enter_context(connect(target, group=group, staged=background))
        link.sync(trainers.model(0))  # Kernels are compiled now, and not against the short timeout.
        store = group.get_group_store()
        stack.callback(store.set_timeout, store.timeout)
        store.set_timeout(timedelta(seconds=TIMEOUT))
        group.set_timeout(timedelta(seconds=TIMEOUT))
        if engine is not None:
            _start_long_request(engine)
        report = link.sync_async(weights).result() if background else link.sync(weights)
    assert engine is None or differences(engine, RECIPE, 1) == []
    dist.barrier()
    dist.destroy_process_group(group)
    return report.phases["drain"]


@pytest.mark.parametrize("background", [False, True])
def test_a_drain_may_outlast_the_groups_timeout(pool, background):
    assert min(pool.run(_long_drain, background)) > TIMEOUT


def _a_dead_engine(rank, background, beside_a_live_one):
    model = trainers.model(1)
    qrefit.enable_qat(model, RECIPE)
    logprobs(model, tokens(rank))
    engine = trainers.engine(RECIPE) if rank == 3 else None
    with contextlib.ExitStack() as stack:
        engines, dead = [engine] * (rank == 3), None
        if rank == (3 if beside_a_live_one else 0):
            dead = stack.enter_context(serving(trainers.reused_engine(RECIPE)))
            engines.insert(0, dead.url)
        link = stack.enter_context(connect(engines or None, transport="bytes"))
        with pytest.raises(qrefit.SyncError, match="whole number") as early:
            link.sync(model, version=-rank)
        if dead is not None:
            dead.loses_reply = lambda body: True
        with pytest.raises(qrefit.SyncError) as error:
            link.sync_async(model).result() if background else link.sync(model)
    ours = scales_in_use(model)
    assert max(ours) < 1
    assert engine is None or ours == set(engine_scales(engine).values())
    return early.value.engines, error.value.engines, ours


@pytest.mark.parametrize(("background", "beside_a_live_one"), [(False, False), (False, True), (True, True)])
def test_all_ranks_know_each_engines_state_and_adopt_the_scales_that_one_has(pool, background, beside_a_live_one):
    first, *others = pool.run(_a_dead_engine, background, beside_a_live_one)
    assert others == [first] * 3
    assert [(each.state, each.version) for each in first[0]] == [("serving", 0)] * 2
    assert [(each.state, each.version) for each in first[1]] == [("unknown", None), ("serving", 1)]
