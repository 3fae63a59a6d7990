"""An FSDP2 training loop that refits a rollout engine after every step.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

import qrefit


def train(name, device, steps=3):
    recipe = qrefit.Recipe(linear="mxfp8", moe="mxfp4")
    model = AutoModelForCausalLM.from_pretrained(name).float().train()
    qrefit.enable_qat(model, recipe)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    # For a server, rank 0 gives its URL instead.
    engine = qrefit.EmbeddedEngine(name, recipe, device=device) if dist.get_rank() == 0 else None
    with qrefit.connect(engine, recipe, group=dist.group.WORLD) as link:
        for _ in range(steps):
            tokens = torch.randint(model.config.vocab_size, (1, 8), device=device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = link.sync(model)
            if dist.get_rank() == 0:
                print(f"version {report.version}: {report.bytes_sent / 1e6:.0f} MB in {report.seconds:.2f} s")
        # This raises, on every rank, unless the engine computes what the model does.
        k3 = link.check(model).k3
        if dist.get_rank() == 0:
            print(f"the engine computes this model, with k3 {k3:.2g}")
        return link.verify(model)


if __name__ == "__main__":
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    differing = train(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", device)
    if dist.get_rank() == 0:
        print(f"{len(differing)} live tensors differ from a cold load")
    dist.destroy_process_group()
