"""vLLM's real worker, model, loader and post-processing, with no server. Each function runs in a fork of its own."""

import contextlib
import gc
import importlib
import os
import sys
import tempfile
import warnings

import huggingface_hub
import torch
import transformers
import vllm
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.worker_base import WorkerWrapperBase

import qrefit
from qrefit import _cli
from qrefit._receiver.census import dotted, take_census, walk
from qrefit._transaction import LocalEngine
from qrefit._weights import Checkpoint
from qrefit.engines._vllm.internals.kernels import prepare_environment
from qrefit.engines._vllm.launch import engine_args
from tests import contract
from tests.vllm import gpu_claims
from tests.vllm.servers import KERNELS

SMALL = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64, "max_num_seqs": 4}
SMALL |= {"max_num_batched_tokens": 64, "kv_cache_memory_bytes": 1_000_000, "block_size": 16}
MODELS = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "mixtral": "Mixtral", "deepseek_v2": "DeepseekV3"}
MODELS |= {"gpt_oss": "GptOss"}


def _import_all():
    for name in ("v1.worker.cpu_worker", "entrypoints.cli.serve", "v1.engine.async_llm"):
        importlib.import_module(f"vllm.{name}")
    for file, family in MODELS.items():  # Or else vLLM starts an interpreter to inspect each.
        name = f"{family}ForCausalLM"
        vllm.ModelRegistry.register_model(
            name, getattr(importlib.import_module(f"vllm.model_executor.models.{file}"), name)
        )
    gc.freeze()  # vLLM collects garbage several times in each start.


_import_all()


def start(arguments, blackwell=True, before_loading=lambda: None):
    """A worker that has loaded its model."""
    config = EngineArgs(**SMALL | arguments).create_engine_config()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        wrapper = WorkerWrapperBase()
        place = {"local_rank": 0, "rank": 0, "distributed_init_method": f"file://{folder}/store"}
        wrapper.init_worker([{"vllm_config": config, "shared_worker_lock": contextlib.nullcontext(), **place}])
        wrapper.init_device()
        if blackwell:
            gpu_claims.claim_blackwell()
        before_loading()
        wrapper.worker.load_model()
    return wrapper.worker


def start_ours(folder, recipe, arguments, *how):
    worker = start(arguments | engine_args(folder, recipe, arguments), *how)
    return worker, LocalEngine(worker.weight_transfer_engine.rank.receiver)


def live(worker):
    return {dotted(path): t for path, t in take_census(dict(worker.get_model().named_modules())).tensors.items()}


def contents(worker):
    def as_bytes(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8).numpy().tobytes()

    return {name: (str(t.dtype), tuple(t.shape), t.stride(), as_bytes(t)) for name, t in live(worker).items()}


def kernels(worker):
    """The class names of the objects that the quantized layers would call."""
    modules = worker.get_model().named_modules()
    return {type(value).__name__ for name, module in modules for _, value in walk(name, module)}


def export(folders, recipe, destination, dialect="compressed-tensors"):
    for folder in folders:
        qrefit.save(str(folder), recipe, destination / folder.name, dialect=dialect)
    return [destination / folder.name for folder in folders]


def stock(saved, arguments, mode="direct", then=None):
    """With no trace of qrefit: the kernels, and the contents after a cold load and after vLLM's own reload."""
    os.environ["VLLM_RELOAD_MODE"] = mode
    worker = start(arguments | {"model": str(saved)})
    states = [contents(worker)]
    if then:
        worker.reload_weights(weights_path=str(then))
        states.append(contents(worker))
    return kernels(worker), *states


def refit(folders, recipe, arguments, start_on=None):
    """The contents after a start on A and after syncs of B and A, the tensors that moved, and what `verify` finds."""
    worker, engine = start_ours(start_on or folders[0], recipe, arguments)
    addresses = {name: tensor.data_ptr() for name, tensor in live(worker).items()}
    states, moved = [contents(worker)], set()
    with qrefit.connect(engine) as link:
        for folder in reversed(folders):
            link.sync(Checkpoint(folder))
            states.append(contents(worker))
            moved |= {name for name, tensor in live(worker).items() if tensor.data_ptr() != addresses.get(name)}
        return states, moved, [link.verify(Checkpoint(folder)) for folder in folders]


def fp8_after_a_sync(folders, recipe, major, environment):
    """With DeepGEMM at hand: the kernels, the link's recipe, and whether a layer holds qrefit's own quantization."""

    def prepare():
        os.environ.update(environment)
        gpu_claims.claim_deep_gemm(major)
        prepare_environment(recipe)

    worker, engine = start_ours(folders[0], recipe, {"moe_backend": "triton"}, False, prepare)
    weights, name = dict(Checkpoint(folders[1])), "model.layers.1.self_attn.o_proj"
    weights[f"{name}.weight"][:128] *= 2**-12  # Too small for vLLM's requantization to leave even powers of two alone.
    with qrefit.connect(engine) as link:
        link.sync(weights)
    layer = worker.get_model().get_submodule(name)
    scale = next(tensor for leaf, tensor in layer.named_parameters() if "weight_scale" in leaf)
    ours = qrefit.quantize(weights[f"{name}.weight"], "fp8", scale_rule=recipe.scale_rule)
    return (
        kernels(worker),
        link.recipe,
        torch.equal(layer.weight.float(), ours.data.float()) and scale.equal(ours.scale),
    )


def on_hopper(folders, recipe, arguments):
    """The kernels, the link's `activations`, what `verify` finds after a sync, and the slower paths that it took."""
    worker, engine = start_ours(folders[0], recipe, arguments, False, lambda: gpu_claims.claim_generation(9))
    with qrefit.connect(engine) as link, warnings.catch_warnings(record=True) as caught:
        link.sync(Checkpoint(folders[1]))
        slower = [str(each.message) for each in caught if "slower" in str(each.message)]
        return kernels(worker), link.recipe.activations, link.verify(Checkpoint(folders[1])), slower


def start_past_the_arguments(folder, arguments, environment):
    """As if `arguments` had reached vLLM in some way that qrefit does not see."""
    start(arguments | engine_args(folder, qrefit.Recipe(), {}), False, lambda: os.environ.update(environment))


def verify_a_revision(cache, model, revision, folders):
    """Starts a hub model from an offline cache. For each folder, whether the engine holds its weights."""
    vars(huggingface_hub.constants).update(HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True)
    with qrefit.connect(start_ours(model, qrefit.Recipe(), {"revision": revision}, False)[1]) as link:
        return [link.verify(Checkpoint(folder)) == [] for folder in folders]


def cold_hashes(folder, recipe, blackwell=True):
    return contract.hashes(start_ours(folder, recipe, {}, blackwell)[1])


def check_contract(folders, recipe, cold):
    engine, weights = start_ours(folders[0], recipe, {})[1], [dict(Checkpoint(folder)) for folder in folders]
    contract.check_all(contract.Subject(engine, weights, cold, contract.a_request_through(engine)))


def stock_generation(saved, prompt, tokens):
    """Greedy tokens and their log-probabilities from a `vllm.LLM` with no trace of qrefit."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engine = vllm.LLM(str(saved), **SMALL, kernel_config=KERNELS)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, detokenize=False)
    output = engine.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)[0].outputs[0]
    return [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]


def embedded_logprobs(folder, recipe, tokens):
    return qrefit.EmbeddedEngine(str(folder), recipe, device="cpu").logprobs([tokens])[0].tolist()


def check(url, key, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with qrefit.connect(url, api_key=key) as link:
        return link.check(model, [list(range(3, 23))])


def serve(model, options, folder):
    """The `qrefit serve` command, in a process group of its own. The file `fault` in `folder` arms a fault."""
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in SMALL.items()]
    sys.argv = ["qrefit", "serve", str(model), "--engine", "vllm", *flags, *options]
    with contract.fault_in_this_process((folder / "fault").exists):  # The workers are forks of this process.
        _cli.main()
