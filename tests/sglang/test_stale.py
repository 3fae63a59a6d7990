"""What SGLang derives from weights after its cold load follows a refit, and `verify` sees what no sync writes."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import qrefit
from qrefit import Recipe
from qrefit.engines.sglang import launch_args
from tests.sglang import in_process
from tests.sglang.harness import OLD

HOPPER = (9, 0)


def sync(engine, folder):
    with qrefit.connect(engine) as link, warnings.catch_warnings(action="ignore"):
        link.sync(load_file(folder / "model.safetensors"))


def router_after_a_sync(arguments, folder):
    runner, engine = in_process.load_engine(arguments)
    gate, rows = runner.model.model.layers[1].mlp.gate, torch.eye(256, dtype=torch.bfloat16)
    with torch.inference_mode():
        gate(rows)
    sync(engine, folder)
    return gate(rows).T.tolist()


def test_glm4s_router_follows_a_sync(run, checkpoints):
    """0.5.12 makes a float32 copy of it in the first forward pass."""
    a, b = checkpoints("glm4_moe")
    found = run(router_after_a_sync, launch_args(a, device="cpu", disable_shared_experts_fusion=True), b)
    assert found == load_file(b / "model.safetensors")["model.layers.1.mlp.gate.weight"].tolist()


def gathered_after_a_sync(arguments, folder):
    """SGLang's own code makes the copies. The second rank is a stand-in, which holds this rank's rows in reverse."""
    from sglang.srt.runtime_context import get_parallel

    from qrefit.engines.sglang._plugin.worker import worker_of

    def all_gather(tensor, dim):
        return torch.cat([tensor, tensor.view(torch.uint8).flip(dim).view(tensor.dtype)], dim)

    runner, engine = in_process.load_engine(arguments, HOPPER)
    attention, worker = runner.model.model.layers[1].self_attn, worker_of(runner.model)
    worker.scheduler = mock.Mock()
    group = SimpleNamespace(world_size=2, rank_in_group=0, all_gather=all_gather)

    def pairs():
        replica = attention.q_b_proj_qrep
        query = attention.q_b_proj_qrep_weight if replica is None else replica.weight
        copies = query, attention.w_kc_qrep, attention.w_vc_qrep, attention._dcp_v_weights
        return list(zip(copies, (attention.q_b_proj.weight, attention.w_kc, *[attention.w_vc] * 2), strict=True))

    def fresh():
        return [torch.equal(copy.float(), all_gather(own.data.contiguous(), 0).float()) for copy, own in pairs()]

    with mock.patch.multiple(type(get_parallel()), create=True, dcp_enabled=True, dcp_group=group):
        runner._prepare_replicated_q_proj()
        attention._prepare_dcp_v_weights(group)
        addresses = [tensor.data_ptr() for pair in pairs() for tensor in pair]
        sync(engine, folder)
        before = fresh()
        assert "error" not in (reply := worker.handle({"op": "proceed", "version": 1, "run": True})), reply
    return before, fresh(), addresses == [tensor.data_ptr() for pair in pairs() for tensor in pair]


@pytest.mark.skipif(OLD, reason="0.5.12 has no decode context parallelism")
@pytest.mark.parametrize("format", [None, "fp8"])
def test_weights_that_context_parallelism_gathers_follow_a_sync(format, run, checkpoints):
    a, b = checkpoints("deepseek_v3")
    arguments = launch_args(a, Recipe(format, format), capability=HOPPER)
    assert run(gathered_after_a_sync, arguments, b) == ([False] * 4, [True] * 4, True)


def unseen_by_verify(arguments, folder):
    """Changes every parameter and table, and returns their names with those that `verify` then misses."""
    runner, engine = in_process.load_engine(arguments)
    tensors = dict(runner.model.named_parameters()) | dict(runner.model.named_buffers())
    with qrefit.connect(engine) as link, warnings.catch_warnings(action="ignore"):
        assert link.verify(load_file(folder / "model.safetensors")) == []
        for tensor in tensors.values():
            tensor.data.view(-1)[-1] += 1
        return list(tensors), sorted(tensors.keys() - link.verify(load_file(folder / "model.safetensors")))


@pytest.mark.filterwarnings("ignore:.*expands MXFP4")
def test_verify_sees_every_parameter_and_table(run, checkpoints):
    """SGLang gives MXFP4 experts biases, which stay zero unless something overwrites them."""
    folder = checkpoints("qwen3_moe")[0]
    arguments = launch_args(folder, Recipe(moe=None if OLD else "mxfp4", frozen=["lm_head"]), device="cpu")
    names, unseen = run(unseen_by_verify, arguments, folder)
    assert OLD or "model.layers.0.mlp.experts.w13_weight_bias" in names
    assert unseen == []
