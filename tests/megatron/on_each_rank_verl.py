"""verl's updates from real Megatron shards. Its own engine needs Transformer Engine, so a stand-in holds the model."""

import asyncio
import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qrefit
from qrefit._weights import Checkpoint
from qrefit._weights.scales import QAT
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._actor import Actor
from qrefit.integrations.verl._config import actors_recipe
from qrefit.integrations.verl._updater import Updater
from tests.http_engine import serving
from tests.live import differing, live_bytes
from tests.megatron.bridge import checkpoint
from tests.megatron.on_each_rank import HEADS, with_delta_net
from tests.megatron.on_each_rank_sync import FP8, QWEN, chunks_of, folder

pytestmark = [pytest.mark.usefixtures("ranks"), pytest.mark.filterwarnings("ignore:Tensor parallelism cuts")]


class Rollout(dict):
    checkpoint_engine = SimpleNamespace(update_weights_bucket_megabytes=1)


def stand_in(chunks, export, path=None):
    engine = SimpleNamespace(module=chunks, get_per_tensor_param=export, initialize=lambda: None)
    engine.engine_config, engine.is_param_offload_enabled = SimpleNamespace(strategy="megatron"), False
    engine.model_config, engine.disable_adapter = SimpleNamespace(local_path=path), contextlib.nullcontext
    return engine


def server_at(url, key=None):
    calls = {
        "record_update.remote": mock.AsyncMock(),
        "get_link_arguments.remote": mock.AsyncMock(return_value=(url, key)),
    }
    return mock.Mock(**calls)


@pytest.mark.parametrize("fault", [None, "unknown parameter", "misread shard"])
def test_shards_are_sent_only_if_they_agree_with_the_bridge(fault, monkeypatch):
    monkeypatch.setattr(_internals, "lora_as_adapter", lambda _: False)
    chunks, exports = chunks_of("qwen3_moe", HEADS, "expert", **QWEN), []
    if fault == "unknown parameter":
        chunks[0].decoder.layers[0].register_parameter("sinks", torch.nn.Parameter(torch.ones(4)))
    elif fault:
        chunks[0].decoder.final_layernorm.weight.data += 1

    def export():
        exports.append(None)
        return checkpoint("qwen3_moe", **HEADS)[1].items(), None

    engine = stand_in(chunks, export)
    rollout = Rollout(quantization={"linear": "fp8", "moe": "fp8"})
    Actor(engine, rollout, FP8)
    with contextlib.ExitStack() as stack:
        servers = []
        if dist.get_rank() == 0:
            served, cold = (qrefit.EmbeddedEngine(folder("qwen3_moe", new, **HEADS).name, FP8) for new in (False, True))
            servers.append(server_at(stack.enter_context(serving(served)).url))
        updater = stack.enter_context(contextlib.closing(Updater(rollout, "naive", servers)))
        for step in (1, 2, 3):
            asyncio.run(updater.update(engine.get_per_tensor_param()[0], step))
    assert len(exports) == {None: 1, "unknown parameter": 3, "misread shard": 4}[fault]
    for server in servers:
        step, metrics = server.record_update.remote.call_args.args
        assert (step, metrics["version"], metrics["gathered"]) == (3, 3, fault is not None)
        assert not differing(live_bytes(served), live_bytes(cold))


def follow_qwen3_5(quantization, mode, url_of):
    """Two updates from expert-parallel shards under QAT. The first compares them with the bridge's stream."""
    chunks = chunks_of("qwen3_5_moe", {}, "expert", edit_spec=with_delta_net, **QWEN)
    for name, norm in chunks[0].named_modules():  # The checkpoint's are zero-centred.
        if isinstance(norm, torch.nn.RMSNorm) and not name.endswith("out_norm"):
            norm.weight.data = norm.weight.data.float() + 1
    qat, tensors = {"enable": True, "mode": mode}, checkpoint("qwen3_5_moe")[1]
    rollout = Rollout(quantization=quantization | {"frozen": ["model.visual"]}, qat=qat)
    recipe = actors_recipe(rollout, {"megatron": {"qat": qat}})
    engine = stand_in(chunks, lambda: (tensors.items(), None), checkpoint("qwen3_5_moe")[0].config)
    servers = [] if dist.get_rank() else [server_at(url_of(recipe))]
    with mock.patch.object(_internals, "lora_as_adapter", return_value=False):
        Actor(engine, rollout, recipe)
    engine.initialize()
    assert QAT in vars(chunks[0])
    with contextlib.closing(Updater(rollout, "naive", servers)) as updater:
        for step in (1, 2):
            asyncio.run(updater.update(engine.get_per_tensor_param()[0], step))
    for server in servers:
        metrics = server.record_update.remote.call_args.args[1]
        assert (metrics["version"], metrics["gathered"]) == (2, 0)
        with qrefit.connect(url_of(recipe)) as link:
            assert link.verify(tensors) == [] and link.verify(Checkpoint(folder("qwen3_5_moe", False).name))
    dist.barrier()
    return recipe


def test_expert_parallel_qwen3_5_under_w4a16():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def url_of(recipe):
            return stack.enter_context(serving(qrefit.EmbeddedEngine(folder("qwen3_5_moe", False).name, recipe))).url

        assert follow_qwen3_5({"linear": "nvfp4", "moe": "nvfp4"}, "w4a16", url_of).activations is False


@pytest.mark.skipif("SGLANG_URL" not in os.environ, reason="a sweep in test_two_ranks.py starts the server")
def test_expert_parallel_qwen3_5_into_tensor_parallel_sglang():
    assert follow_qwen3_5({"moe": "mxfp4"}, "mxfp4", lambda recipe: os.environ["SGLANG_URL"]).moe == "mxfp4"
