"""torchrun --nproc-per-node 2 -m tests.trl.on_each_rank MODEL URL OUTPUT JOB...: runs each job, and asserts."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.tensor import DTensor

import qrefit
from tests.sglang.servers import KEY
from tests.trl import jobs

FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


@contextmanager
def fsdp_on_a_cpu():
    """Accelerate turns FSDP on only where there are accelerators. All else in it works on Gloo too."""
    initialize = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        initialize(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp):
        yield


def three_steps(folder, engine, output, **settings):
    trainer = jobs.trainer(folder, engine, jobs.config(output, max_steps=3, **settings), check=True)
    trainer.train()
    has_engine = dist.get_rank() == 0 or not isinstance(engine, str)
    assert [(each.version, each.differing) for each in trainer.rollouts] == [
        (step if has_engine else None, []) for step in range(3)
    ]
    k3 = jobs.logged(trainer, "qrefit/k3")
    assert len(k3) == 3 and all(0 < each < jobs.K3_WITH_QAT for each in k3), k3
    completions = [None] * 2
    dist.all_gather_object(completions, trainer.rollouts[0].rows("completion"))
    assert completions[0] != completions[1]
    assert_serves_the_whole_model(trainer, engine, 3)
    return trainer


def assert_serves_the_whole_model(trainer, engine, version):
    """By a link of another kind, which is given gathered weights."""
    state = trainer.model.state_dict()
    whole = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}
    trainer.link.close()
    if dist.get_rank() == 0:
        with qrefit.connect(engine, api_key=KEY) as link:
            assert link.version == version and link.verify(whole) == []
    dist.barrier()


def assert_sharded(trainer):
    assert trainer.accelerator.is_fsdp2
    weight = trainer.model.model.layers[0].mlp.experts.down_proj
    assert isinstance(weight, DTensor) and weight.to_local().numel() * 2 == weight.numel()


def ddp(folder, url, output):
    trainer = three_steps(folder, url, output)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


def fsdp2(folder, url, output):
    assert_sharded(three_steps(folder, url, output, **FSDP2))


def fsdp2_embedded(folder, _, output):
    engine = qrefit.EmbeddedEngine(folder, qrefit.Recipe(moe="mxfp4", activations=False))
    assert_sharded(three_steps(folder, engine, output, gradient_accumulation_steps=2, **FSDP2))


def fsdp2_nvfp4(folder, _, output):
    """Its activation scales are an entry of the state that is no parameter, which Accelerate loads and saves."""
    engine = qrefit.EmbeddedEngine(folder, qrefit.Recipe(moe="nvfp4"))
    fsdp = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}}
    args = jobs.config(output, max_steps=2, save_strategy="steps", eval_strategy="steps", eval_steps=1, **fsdp)
    trainer = jobs.trainer(folder, engine, args, eval_dataset=jobs.chats())
    trainer.train()
    assert [(each.version, each.differing) for each in trainer.rollouts] == [(0, []), (1, []), (1, []), (2, [])]
    assert_sharded(trainer)
    assert_serves_the_whole_model(trainer, engine, 2)


def tools(folder, url, output):
    """One process runs out of tool calls before the other does."""
    trainer = jobs.trainer_with_a_tool(folder, url, output, per_device_train_batch_size=2, max_steps=3)
    trainer.train()
    assert max(jobs.logged(trainer, "tools/call_frequency")) > 0
    assert_serves_the_whole_model(trainer, url, 3)


def fsdp2_async(folder, url, output):
    trainer, served = jobs.train_asynchronously(folder, url, output, **FSDP2)
    assert served == [(version if dist.get_rank() == 0 else None, []) for version in (2, 3, 4, 5)]
    jobs.assert_rollouts_followed_the_weights(trainer)
    assert_sharded(trainer)
    assert_serves_the_whole_model(trainer, url, 5)


if __name__ == "__main__":
    folder, url, output, *names = sys.argv[1:]
    with fsdp_on_a_cpu():
        for name in names:
            globals()[name](folder, url, output)
    Path(output, f"{dist.get_rank()}.json").write_text(json.dumps(names))
    dist.destroy_process_group()
