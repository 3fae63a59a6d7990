"""What goes wrong on one rank is raised on all, in the same words, and the link works afterwards."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard

import qrefit
from qrefit import _kernels
from tests.http_engine import serving
from tests.sharded import trainers
from tests.sharded.trainers import LAYOUTS, connect, differences

RECIPE = qrefit.Recipe("fp8", "nvfp4")
QUERY = "model.layers.1.self_attn.q_proj.weight"
STACK = "model.layers.1.mlp.experts.gate_up_proj"
NORM = "model.norm.weight"


def _caught(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (qrefit.QrefitError, KeyboardInterrupt) as error:
        return type(error), str(error)
    return None, ""


def _same(results):
    assert results == [results[0]] * len(results)
    return results[0]


@contextlib.contextmanager
def _on_call(owner, name, number, action):
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*arguments, **options):
        if next(calls) == number:
            action()
        return real(*arguments, **options)

    with mock.patch.object(owner, name, wrapper):
        yield


def _raise(error):
    raise error


def _ctrl_c():
    signal.raise_signal(signal.SIGINT)


def _spoil(fault, weights, stack):
    def poison(name, index, value=torch.nan):
        weights[name] = weights[name].clone()
        weights[name].to_local()[index] = value

    def broken(error):
        yield from list(weights.items())[:5]
        raise error

    match fault:
        case "nan in a seam":
            poison(QUERY, (3, 3))
        case "nan in an expert":
            poison(STACK, (0, 300, 0))
        case "infinity in a norm":
            poison(NORM, 0, torch.inf)
        case "unknown":
            weights["model.norm.wieght"] = torch.ones(160)
        case "local shard":
            weights[QUERY] = weights[QUERY].to_local()
        case "integers":
            weights[QUERY] = weights[QUERY].to(torch.int8)
        case "partial":
            weights[NORM] = DTensor.from_local(torch.ones(160), trainers.mesh(4), [Partial()])
        case "short shard":
            weights[NORM] = DTensor.from_local(torch.ones(9), trainers.mesh(4), [Shard(0)], shape=(160,), stride=(1,))
        case "twice":
            return [*weights.items(), (QUERY, weights[QUERY])]
        case "missing shard":
            del weights[QUERY]
        case "freed":
            weights[NORM] = torch.ones(160)
            weights[NORM].untyped_storage().resize_(0)
        case "no weights":
            return None
        case "source":
            return broken(OSError("the disk is gone"))
        case "exit":
            return broken(SystemExit(3))
        case "out of memory":
            stack.enter_context(_on_call(_kernels, "quantize_into", 3, lambda: _raise(torch.OutOfMemoryError("full"))))
        case "ctrl-c in a kernel":
            stack.enter_context(_on_call(_kernels, "quantize_into", 3, _ctrl_c))
        case "ctrl-c in a collective":
            stack.enter_context(_on_call(dist, "batch_isend_irecv", 2, _ctrl_c))
    return weights


def _one_rank_fails(rank, fault, receiver):
    engine = trainers.reused_engine(RECIPE) if rank == receiver else None
    good = trainers.fsdp_state(1)
    with connect(engine) as link:
        with contextlib.ExitStack() as stack:
            weights = dict(good)
            caught = _caught(link.sync, _spoil(fault, weights, stack) if rank == 2 else weights)
        assert engine is None or (engine.version == 0 and differences(engine, RECIPE, 0) == [])
        assert link.sync(good).version == 1
        assert engine is None or differences(engine, RECIPE, 1) == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return caught


FAULTS = {
    "nan in a seam": f"On rank 2: {QUERY} holds NaN",
    "nan in an expert": "On rank 2: model.layers.1.mlp.experts.4.up_proj.weight holds NaN",
    "infinity in a norm": f"On rank 2: {NORM} holds NaN or infinity",
    "unknown": f"On rank 2: model.norm.wieght is not a tensor of this model. Did you mean {NORM}?",
    "local shard": f"On rank 2: {QUERY} has shape [64, 160], but the model's is [256, 160]",
    "integers": f"On rank 2: {QUERY} is torch.int8",
    "partial": f"On rank 2: {NORM} has the placement Partial",
    "short shard": f"On rank 2: {NORM} has a local shard of shape [9]",
    "twice": f"On rank 2: {QUERY} comes twice",
    "missing shard": f"No rank of the group sends {QUERY}[128:192, 0:160]",
    "freed": f"On rank 2: {NORM} has no memory",
    "no weights": "On rank 2: weights must be a module",
    "source": "On rank 2: OSError: the disk is gone.",
    "exit": "On rank 2: SystemExit: 3.",
    "out of memory": "On rank 2: OutOfMemoryError: full.",
    "ctrl-c in a kernel": "On rank 2: The call was interrupted.",
    "ctrl-c in a collective": "On rank 2: The call was interrupted.",
}


@pytest.mark.parametrize(
    ("fault", "receiver"), [(fault, 0) for fault in FAULTS] + [("nan in an expert", 2), ("ctrl-c in a collective", 2)]
)
def test_a_failure_on_one_rank(pool, fault, receiver):
    kind, text = _same(pool.run(_one_rank_fails, fault, receiver))
    assert kind is (KeyboardInterrupt if "ctrl-c" in fault else qrefit.SyncError)
    assert text.startswith(FAULTS[fault]) and "Nothing changed" in text


def _an_engine_fails(rank, receivers):
    engine = trainers.engine(RECIPE) if rank in receivers else None
    with connect(engine) as link, contextlib.ExitStack() as stack:
        if rank == 1:
            stack.enter_context(_on_call(engine._receiver, "receive", 3, lambda: _raise(RuntimeError("it broke"))))
        caught = _caught(link.sync, LAYOUTS["fsdp"](1))
        assert engine is None or differences(engine, RECIPE, int(rank != 1)) == []
        version = link.sync(LAYOUTS["fsdp"](1)).version
        assert engine is None or (engine.version == version and differences(engine, RECIPE, 1) == [])
    return *caught, version


@pytest.mark.parametrize("receivers", [(1,), (1, 3)])
def test_an_engine_fails_and_those_of_other_ranks_finish(pool, receivers):
    kind, text, version = _same(pool.run(_an_engine_fails, receivers))
    assert kind is qrefit.SyncError and text.startswith("On rank 1: ") and "it broke" in text
    assert "still serves version 0" in text and version == len(receivers)
    assert ("other ranks' engines serve version 1" in text) == (len(receivers) == 2)


def _interrupted_in_the_commit(rank):
    engine = trainers.engine(RECIPE) if rank == 0 else None
    with (
        connect(engine) as link,
        _on_call(engine._receiver, "vote", 1, _ctrl_c) if engine else contextlib.nullcontext(),
    ):
        return _caught(link.sync, LAYOUTS["fsdp"](1))


def test_ctrl_c_that_comes_too_late_says_so(pool):
    kind, text = _same(pool.run(_interrupted_in_the_commit))
    assert kind is KeyboardInterrupt and "already completed: the engines serve version 1" in text


def _misuse(rank):
    with connect(trainers.engine(RECIPE) if rank == 0 else None) as link:
        model = LAYOUTS["fsdp"](1)
        caught = [
            _caught(link.sync, model, version=-1 if rank == 3 else 1),
            _caught(link.sync, model, version=rank // 3),
            _caught(link.verify if rank == 1 else link.sync, model),
            _caught(link.sync, {name: t for name, t in trainers.own_experts(1).items() if ".experts.3." not in name}),
        ]
        if rank == 2:
            link.close()
        return [*caught, _caught(link.sync, model)]


def test_ranks_that_disagree_about_a_call(pool):
    kinds, texts = zip(*_same(pool.run(_misuse)), strict=True)
    assert set(kinds) == {qrefit.SyncError}
    assert texts[0].startswith("On rank 3: version is -1")
    assert "On ranks 0, 1, 2: sync(version=0). On rank 3: sync(version=1)." in texts[1]
    assert "On rank 1: verify()." in texts[2]
    assert "experts.3.gate_proj.weight is missing from the weights of all ranks" in texts[3]
    assert texts[4].startswith("On rank 2: This link is closed")


def _bad_connections(rank):
    other = qrefit.Recipe("mxfp8", "nvfp4")
    engine = trainers.engine(other if rank else RECIPE) if rank < 2 else None
    first = engine if rank == 0 else None
    with serving(engine) as server:
        urls = [server.url]
        dist.broadcast_object_list(urls, 0)
        return [
            _caught(connect, None),
            _caught(connect, engine),
            _caught(connect, first, other if rank == 3 else None),
            _caught(connect, 5 if rank == 1 else first),
            _caught(connect, first, in_flight="wait" if rank == 2 else "drain"),
            _caught(connect, urls[0]),
            _caught(connect, first, group="world"),
        ]


def test_connect_fails_on_all_ranks(pool):
    expected = [
        (qrefit.QrefitError, "engine is None on every rank"),
        (qrefit.RecipeError, "On rank 1: This rank's engine (here) and that of rank 0 (there) hold different"),
        (qrefit.RecipeError, "On rank 3: The recipe given (here) is not the engine's"),
        (qrefit.QrefitError, "On rank 1: A int is no engine"),
        (qrefit.RecipeError, "On rank 2: in_flight is 'wait'"),
        (qrefit.QrefitError, "is given on ranks 0, 1, 2, 3. Give it on one"),
        (qrefit.RecipeError, "group is 'world'"),
    ]
    for (kind, text), (wanted, words) in zip(_same(pool.run(_bad_connections)), expected, strict=True):
        assert kind is wanted and words in text


def _a_rank_dies(rank):
    engine = trainers.engine(RECIPE) if rank == 0 else None
    with connect(engine) as link, contextlib.ExitStack() as stack:
        model = LAYOUTS["fsdp"](1)
        if rank == 2:
            stack.enter_context(_on_call(_kernels, "quantize_into", 3, lambda: os._exit(1)))
        caught = _caught(link.sync, model)
    return caught, engine and (engine.version, differences(engine, RECIPE, 0))


def test_a_rank_that_dies_leaves_the_engine_whole(pool):
    results = pool.run(_a_rank_dies, dying=[2])
    assert all(kind is qrefit.SyncError and "process group failed" in text for (kind, text), _ in results)
    assert results[0][1] == (0, []) and "still serves version 0" in results[0][0][1]
