"""A training script for slime or miles: the steps of their `train.py`, with forks in place of Ray's actors.

The arguments, the engines' class, the trainer's actor and all that it calls are the framework's own. What happens is
appended to the file that QREFIT_TEST_EVENTS names.
"""

import copy
import importlib
import json
import multiprocessing
import os
import traceback
from types import SimpleNamespace

import psutil
import ray
import requests
import torch

from tests.ports import free_port
from tests.slime import on_a_cpu

NAME, RANKS, PROMPT = os.environ["QREFIT_TEST_FRAMEWORK"], 2, 8


def own(module):
    return importlib.import_module(f"{NAME}.{module}")


def note(**event):
    with open(os.environ["QREFIT_TEST_EVENTS"], "a") as file:
        print(json.dumps(event), file=file)


def own_init(args):
    """The job's own --custom-megatron-init-path."""
    note(kind="own_init")


class Rank:
    """In a fork."""

    def __init__(self, args, rank, port):
        on_a_cpu.start_rank(NAME)
        module = own("backends.megatron_utils.actor")
        # As Ray would send it: a subclass that has copies of the methods.
        sent = ray.cloudpickle.dumps(ray.remote(module.MegatronTrainRayActor).__ray_metadata__.modified_class)
        kind = ray.cloudpickle.loads(sent)
        if NAME == "slime":
            self.actor, more = kind(RANKS, rank, "127.0.0.1", port), {}
            logs = module.train_metric_utils
        else:
            self.actor = kind(args, RANKS, rank, "127.0.0.1", port, None, "actor", 0)
            logs, more = module, {"indep_dp_info": module.IndepDPInfo.create_trivial()}
        logs.log_rollout_data = self._note_batch
        logs.log_perf_data = lambda step, args, extra_metrics: note(kind="metrics", step=step, **extra_metrics)
        build = module.initialize_model_and_optimizer

        def build_and_watch(*args, **kwargs):
            built = build(*args, **kwargs)
            on_a_cpu.MEMORY.tensors = [each for chunk in built[0] for each in chunk.parameters()]
            return built

        module.initialize_model_and_optimizer = build_and_watch
        self.actor.init(args, "actor", with_ref=args.use_kl_loss, **more)

    def _note_batch(self, step, args, batch):
        if batch.get("log_probs"):  # The last stage has them.
            names = [name for name in ("log_probs", "ref_log_probs", "rollout_log_probs") if name in batch]
            note(kind="batch", step=step, **{name: torch.cat(batch[name]).float().tolist() for name in names})

    def parallelism(self):
        return self.actor.train_parallel_config

    def train(self, step, batch):
        self.actor.train(step, batch)
        if NAME == "miles" and self.actor.args.offload_train:
            self.actor.sleep()

    def update(self, engines, are_new):
        handles, offsets, counts = [*map(on_a_cpu.Handle, engines)], [*range(len(engines))], [1] * len(engines)
        manager = SimpleNamespace(
            get_updatable_engines_and_lock=lambda: (handles, None, are_new, counts, offsets, [{}] * len(engines)),
            clear_updatable_num_new_engines=lambda: None,
            clear_updatable_has_new_engines=lambda: None,
            set_weight_version=lambda version: None,
        )
        self.actor.rollout_manager = on_a_cpu.Handle(manager)
        if NAME == "slime":
            self.actor.update_weights()
        else:
            listed = own("ray.rollout.rollout_manager").EnginesAndLock(handles, None, are_new, counts, offsets)
            self.actor.update_weights(listed)


def serve_rank(pipe, *arguments):
    rank = Rank(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(rank, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Trainer:
    def __init__(self, args):
        context, port, self._pipes = multiprocessing.get_context("fork"), free_port(), []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            context.Process(target=serve_rank, args=(theirs, args, rank, port), daemon=True).start()
            theirs.close()
            self._pipes.append(ours)

    def attempt(self, method, *arguments):
        for pipe in self._pipes:
            pipe.send((method, arguments))
        return [pipe.recv() for pipe in self._pipes]

    def call(self, method, *arguments):
        results = self.attempt(method, *arguments)
        for error in (each for each in results if isinstance(each, Exception)):
            raise error
        return results[0]


def start_engine(args, rank):
    """What the rollout manager's actor for an engine does. Returns that actor, and the server's process."""
    overrides = {"enable_memory_saver": False}  # tests/sglang/faults wipes the weights in its place.
    kind = on_a_cpu.engine_class(NAME, args.sglang_admin_api_key)
    engine = kind(args, rank, base_gpu_id=0, sglang_overrides=overrides, num_gpus_per_engine=1)
    engine.init(f"127.0.0.1:{free_port()}", free_port(), free_port(), host="127.0.0.1")
    return engine, psutil.Process(vars(engine).pop("process").pid)


def kill(process):
    for each in [*process.children(recursive=True), process]:
        each.kill()


def roll_out(args, step, engines, parallelism):
    sample_class, samples, versions = own("utils.types").Sample, [], []
    for index in range(args.global_batch_size):
        engine, prompt = engines[index % len(engines)], list(range(3 + index, 3 + index + PROMPT))
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 12, "ignore_eos": True}}
        url = f"http://{engine.server_host}:{engine.server_port}/generate"
        reply = requests.post(url, json=body | {"return_logprob": True}, timeout=120)
        reply.raise_for_status()
        logprobs, tokens, _ = map(list, zip(*reply.json()["meta_info"]["output_token_logprobs"], strict=True))
        versions.append(reply.json()["meta_info"]["weight_version"])
        given = {"tokens": prompt + tokens, "response_length": len(tokens), "rollout_log_probs": logprobs}
        samples.append(sample_class(group_index=index // 2, index=index, reward=float(index % 2), **given))
    note(kind="rollout", step=step, versions=versions)
    if NAME == "miles":
        conversion = own("ray.rollout.train_data_conversion")
        batch = conversion.convert_samples_to_train_data(args, samples, {}, None, None)
        return conversion.split_train_data_by_dp(args, batch, parallelism)
    manager = object.__new__(own("ray.rollout").RolloutManager.__ray_metadata__.modified_class)
    manager.args, manager.train_parallel_config = args, parallelism
    manager.custom_convert_samples_to_train_data_func = manager.custom_reward_post_process_func = None
    return manager._split_train_data_by_dp(manager._convert_samples_to_train_data(samples))


def train(args):
    note(kind="arguments", names=list(vars(args)))
    trainer = Trainer(copy.deepcopy(args))
    parallelism = trainer.call("parallelism")
    if NAME == "miles":
        own("utils.object_store").init_instance(args)
    engines, processes = map(list, zip(*(start_engine(args, n) for n in range(args.rollout_num_gpus)), strict=True))

    def update(are_new):
        sleeping = engines if args.offload_rollout else []
        for engine in sleeping:
            engine.release_memory_occupation()
            engine.resume_memory_occupation(tags=["weights"])
        trainer.call("update", engines, are_new)
        for engine in sleeping:
            engine.resume_memory_occupation(tags=["kv_cache", "cuda_graph"])

    update(are_new=True)
    for step in range(args.num_rollout):
        trainer.call("train", step, roll_out(args, step, engines, parallelism))
        if replaces := step == 1:
            kill(processes[-1])
            note(kind="dead", errors=[str(each) for each in trainer.attempt("update", engines, False)])
            engines[-1], processes[-1] = start_engine(args, len(engines) - 1)
        update(are_new=replaces)


if __name__ == "__main__":
    try:
        train(own("utils.arguments").parse_args())
    finally:
        for child in psutil.Process().children(recursive=True):
            child.kill()
