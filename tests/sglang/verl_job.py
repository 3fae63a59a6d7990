"""A verl job on a CPU: its real YAML, server and FSDP worker. The functions that take `actor` run in verl_actors."""

import importlib.util
import os
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist


def settings(model, *overrides):
    """Hydra's arguments for `actor_rollout_ref`. An override is relative to it, and may add a key."""
    on_cpu = [
        f"model.path={model}",
        "model.load_tokenizer=false",
        "model.use_remove_padding=false",
        "model.override_config.attn_implementation=sdpa",
        "actor.strategy=fsdp2",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "actor.optim.total_training_steps=1",
        "actor.fsdp_config.use_torch_compile=false",
        "rollout.name=sglang",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
    ]
    return [f"++actor_rollout_ref.{each}" for each in (*on_cpu, *overrides)]


def configuration(model, *overrides):
    """That section of verl's PPO trainer."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    folder = Path(importlib.util.find_spec("verl").origin).parent / "trainer" / "config"
    with initialize_config_dir(str(folder), version_base=None):
        config = compose("ppo_trainer", settings(model, *overrides))
    OmegaConf.resolve(config)
    return config.actor_rollout_ref


def replica_of(config):
    """Made as verl's server manager makes it."""
    from verl.workers.rollout.replica import get_rollout_replica_class

    replica_class = get_rollout_replica_class(config.rollout.name)
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"  # verl sets and then deletes it.
    return replica_class(replica_rank=0, config=config.rollout, model_config=config.model, gpus_per_node=1)


async def launch(actor, config):
    """What `SGLangReplica.launch_servers` has Ray do."""
    import ray
    from verl.workers.rollout.replica import RolloutMode

    ray.util.get_node_ip_address = lambda: "127.0.0.1"
    replica = replica_of(config)
    server_class = ray.cloudpickle.loads(ray.cloudpickle.dumps(replica.server_class.__ray_metadata__.modified_class))
    actor.instance = server_class(replica.config, replica.model_config, RolloutMode.HYBRID, [], 0, 0, 1, "", 0)
    await actor.instance.launch_server()


def use_cpu():
    """verl has no CPU platform, but lets a plugin add one."""
    from verl.plugin.platform.platform_cuda import PlatformCUDA
    from verl.plugin.platform.platform_manager import set_platform

    def nothing(*args, **kwargs):
        return 0

    counters = ["empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"]
    module = SimpleNamespace(**vars(torch.cpu) | dict.fromkeys(counters, nothing))
    module.mem_get_info, module.get_device_name = lambda *_: (0, 0), lambda *_: "CPU"

    class Cpu(PlatformCUDA):
        device_name, device_module = "cpu", module
        set_allocator_settings = empty_cache = synchronize = nothing

        def current_device(self):
            return "cpu"

        def communication_backend_name(self):
            return "gloo"

    set_platform(Cpu())
    # FSDP1 takes it that only a GPU can broadcast.
    torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = nothing


def rank_environment(rank, ranks):
    sizes = {"RANK": rank, "WORLD_SIZE": ranks, "RAY_LOCAL_WORLD_SIZE": ranks}
    unused = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    return {name: str(value) for name, value in sizes.items()} | unused | {"VERL_ENGINE_DEVICE": "cuda"}


def join(actor, store, server):
    import ray

    use_cpu()
    ray.get_actor = {"sglang_server_0_0": server}.__getitem__
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), ranks, rank)


def build_worker(config, role):
    from verl.workers.engine_workers import ActorRolloutRefWorker

    worker = ActorRolloutRefWorker(config, role)
    worker.init_model()
    return worker


def load(worker, weights):
    """Stands for training."""
    from torch.distributed.tensor import distribute_tensor

    with torch.no_grad():
        for name, shard in worker.actor.engine.module.named_parameters():
            shard.copy_(distribute_tensor(weights[name].to(shard.dtype), shard.device_mesh, shard.placements))


def logprobs(model, tokens):
    ids = torch.tensor([tokens])
    with torch.no_grad():
        scores = model(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    if hasattr(model, "reshard"):
        model.reshard()
    return scores.gather(-1, ids[0, 1:, None]).flatten()
