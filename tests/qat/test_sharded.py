"""FSDP2 on two Gloo ranks. Each rank runs this file as a script."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import qrefit
from tests.tiny_models import tiny_model
from tests.trainers import engine_scales, gradients, logprobs, tokens

RECIPE = qrefit.Recipe("nvfp4", "nvfp4")


def test_two_ranks(folder_of, tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    command = [sys.executable, __file__, str(folder_of("qwen3_moe")), str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def sharded(seed, *, first, projections=False):
    """Float32 masters that compute in BF16, with QAT enabled `first` or after sharding."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = tiny_model("qwen3_moe", seed).float().train(), dist.init_device_mesh("cpu", (2,))
    if first:
        qrefit.enable_qat(model, RECIPE)
    parts = [model.model.layers[0].self_attn.k_proj] * projections
    for module in (*parts, *model.model.layers, model):
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        )
    if not first:
        qrefit.enable_qat(model, RECIPE)
    return model


def on_each_rank(folder, scratch, rank):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    model, plain = sharded(1, first=True), tiny_model("qwen3_moe", 1)
    qrefit.enable_qat(plain, RECIPE)
    both = [gradients(plain, tokens(seed)) for seed in range(2)]
    for switch in (model.gradient_checkpointing_enable, model.gradient_checkpointing_disable):
        switch()
        for name, gradient in gradients(model, tokens(rank)).items():
            assert torch.equal(gradient.full_tensor(), (both[0][name].float() + both[1][name].float()) / 2), name

    # Only one rank sees an outlier.
    for each in (plain, model) if rank else (plain,):
        each.model.layers[0].self_attn.o_proj.forward.__self__.weights["weight"].site.observe(
            torch.full((1, 16), 5000.0)
        )
    engine, expected = (qrefit.EmbeddedEngine(folder, RECIPE, device="cpu") for _ in range(2))
    with qrefit.connect(engine) as link, qrefit.connect(expected) as other:
        with pytest.warns(UserWarning, match="Only this rank's"):
            other.sync(plain)
        link.sync(model.state_dict())
        assert engine_scales(engine) == engine_scales(expected) and max(engine_scales(engine).values()) == 2
        with torch.no_grad():
            assert torch.equal(logprobs(model, tokens(rank)), engine.logprobs(tokens(rank)))
        link.sync(model)

    dcp.save(get_model_state_dict(model), checkpoint_id=scratch / "state")
    resumed = sharded(2, first=False)
    state = get_model_state_dict(resumed)
    dcp.load(state, checkpoint_id=scratch / "state")
    set_model_state_dict(resumed, state)
    with torch.no_grad():
        assert torch.equal(logprobs(resumed, tokens(rank)), engine.logprobs(tokens(rank)))

    for each, batches in ((plain, [tokens(0, 1), tokens(1, 1)]), (resumed, [tokens(rank, 1)])):
        qrefit.disable_qat(each)
        qrefit.calibrate(each, RECIPE, batches)
    assert resumed._qrefit_scales.state() == plain._qrefit_scales.state()

    for wrap, group in ((torch.nn.parallel.DistributedDataParallel, None), (lambda model: model, dist.group.WORLD)):
        replica = tiny_model("qwen3_moe", 1)
        qrefit.calibrate(wrap(replica), RECIPE, [tokens(rank, 1)], group=group)
        assert replica._qrefit_scales.state() == plain._qrefit_scales.state()

    with pytest.raises(qrefit.QrefitError, match="fully_shard to decoder layers"):
        sharded(1, first=False, projections=True)(tokens())


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, scratch, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    store = (scratch / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(minutes=4))
    on_each_rank(folder, scratch, rank)
    dist.destroy_process_group()
