"""verl's updates from real Megatron shards. Its own engine needs Transformer Engine, so a stand-in holds the model."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import qrefit
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._actor import Actor
from qrefit.integrations.verl._updater import Updater
from tests.http_engine import serving
from tests.live import differing, live_bytes
from tests.megatron.bridge import checkpoint
from tests.megatron.on_each_rank import HEADS
from tests.megatron.on_each_rank_sync import FP8, QWEN, chunks_of, folder

pytestmark = [pytest.mark.usefixtures("ranks"), pytest.mark.filterwarnings("ignore:Tensor parallelism cuts")]


class Rollout(dict):
    checkpoint_engine = SimpleNamespace(update_weights_bucket_megabytes=1)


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

    engine = SimpleNamespace(module=chunks, get_per_tensor_param=export, initialize=None, model_config=None)
    engine.engine_config, engine.is_param_offload_enabled = SimpleNamespace(strategy="megatron"), False
    rollout = Rollout(quantization={"linear": "fp8", "moe": "fp8"})
    Actor(engine, rollout, FP8)
    with contextlib.ExitStack() as stack:
        servers = []
        if dist.get_rank() == 0:
            served, cold = (qrefit.EmbeddedEngine(folder("qwen3_moe", new, **HEADS).name, FP8) for new in (False, True))
            servers.append(mock.Mock(**{"record_update.remote": mock.AsyncMock()}))
            address = stack.enter_context(serving(served)).url, None
            servers[0].get_link_arguments.remote = mock.AsyncMock(return_value=address)
        updater = stack.enter_context(contextlib.closing(Updater(rollout, "naive", servers)))
        for step in (1, 2, 3):
            asyncio.run(updater.update(engine.get_per_tensor_param()[0], step))
    assert len(exports) == {None: 1, "unknown parameter": 3, "misread shard": 4}[fault]
    for server in servers:
        step, metrics = server.record_update.remote.call_args.args
        assert (step, metrics["version"], metrics["gathered"]) == (3, 3, fault is not None)
        assert not differing(live_bytes(served), live_bytes(cold))
