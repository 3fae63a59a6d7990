"""Lets the unmodified SGLang wheel run on a plain CPU. For test environments only.

`setup.sh` has every interpreter of the environment call `install()` at start-up, because SGLang spawns its schedulers.
SGLang's own modules get an `import` statement that hands out placeholders for packages that need a GPU. Nobody else
sees those, and calling one raises, so no kernel is ever faked.
"""

import builtins
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys

GPU_ONLY = ("sgl_kernel", "soundfile", "torchvision", "tvm_ffi", "xgrammar")
GPU_ONLY_MODULES = ("sglang.srt.multimodal.exact_gpu_image_preprocess", "cutedsl_paged_mqa_logits")
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# SGLang imports hundreds of model files at each start. QREFIT_TEST_MODELS replaces this pattern of the ones to keep.
MODELS = r"llama|qwen[23](_moe)?|qwen3_5|qwen3_next|deepseek_v2|gemma3_causal|glm4_moe|granitemoe|mixtral|transformers"
MODELS += r"|deepseek_nextn|qwen3_moe_mtp|llama_eagle3?|gpt_oss|qwen3_vl_moe"


class Placeholder(type):
    """A name from a missing package. It is a class, because SGLang subclasses such names and annotates with them."""

    def __getattr__(cls, name):
        if name.startswith("__") or "_missing" not in vars(cls):
            raise AttributeError(name)
        return placeholder(f"{cls._missing}.{name}")

    def __call__(cls, *args, **kwargs):
        if "_missing" in vars(cls):
            raise NotImplementedError(f"{cls._missing} is not installed in the CPU test environment")
        return super().__call__(*args, **kwargs)


def placeholder(name):
    accept_anything = classmethod(lambda *_: {"type": "any"})
    return Placeholder(name, (), {"_missing": name, "__get_pydantic_core_schema__": accept_anything})


def skip_image_processors(module):
    module.register_image_processor = lambda *_, **__: None


def never_pin(module):
    import torch

    class Torch:
        def __getattr__(self, name):
            return getattr(torch, name)

        @staticmethod
        def tensor(*args, **kwargs):
            return torch.tensor(*args, **kwargs | {"pin_memory": False})

        @staticmethod
        def zeros(*args, **kwargs):
            return torch.zeros(*args, **kwargs | {"pin_memory": False})

    module.torch, torch.Tensor.pin_memory = Torch(), lambda self: self


def name_missing_operators(module):
    import torch

    operators = ["fused_sigmoid_mul", "fused_qk_gemma_rmsnorm", "fused_qk_gemma_rmsnorm_with_gate"]
    operators += ["fused_gdn_gating", "fused_sigmoid_gating_delta_rule_update"]
    for name in [*operators, "fused_qkvzba_split_reshape_cat_contiguous"]:
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", placeholder(f"torch.ops.sgl_kernel.{name}_cpu"))


def pad_like_a_gpu(module):
    """Attention data parallelism asks for the length with which to pad a batch, which this back end has none of."""
    module.TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1


def skip(*paths):
    """For the steps of a start with a draft that need kernels. Such an engine is refitted, and cannot generate."""

    def patch(module):
        for owner, name in (path.split(".") for path in paths):
            if hasattr(module, owner):
                setattr(getattr(module, owner), name, lambda *_, **__: None)

    return patch


def never_wait(module):
    """A draft waits for the GPU once it has been given the model's embedding, whatever the device."""
    import torch

    torch.cuda.synchronize = lambda device=None: None


def doze(module):
    """An idle attention group would sleep for a second whenever only the first is sent a message."""
    module.IdleSleeper.maybe_sleep = lambda self: self.poller.poll(20)


def use_host_memory(module):
    """Prefill would have NIXL move its keys and values as if they were on a GPU."""
    module._mem_kind = lambda device: "DRAM"


def skip_other_models(module):
    kept = re.compile(os.environ.get("QREFIT_TEST_MODELS", MODELS))
    files = {os.path.splitext(name)[0] for name in os.listdir(module.__path__[0] + "/srt/models")}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(sorted(name for name in files if not kept.fullmatch(name)))


def fork_engines(module=None):
    """With QREFIT_TEST_FORK set, an engine's processes are forked. Each that is spawned imports SGLang anew."""
    if os.environ.get("QREFIT_TEST_FORK"):
        import multiprocessing

        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None


BEFORE_IMPORT = {
    "sglang": skip_other_models,
    "sglang.srt.models.qwen3_5": name_missing_operators,  # 1.0.1 binds compiled operators as it is imported.
}
AFTER_IMPORT = {
    "sglang": fork_engines,
    "sglang.srt.layers.attention.torch_native_backend": pad_like_a_gpu,
    "sglang.srt.mem_cache.memory_pool": skip("MHATokenToKVPool._init_kv_copy_and_warmup"),
    "sglang.srt.speculative.draft_utils": skip(
        "DraftBackendFactory.create_decode_backend", "DraftBackendFactory.create_draft_extend_backend"
    ),
    "sglang.srt.managers.scheduler": lambda module: (never_wait(module), doze(module)),
    "sglang.srt.disaggregation.nixl.transport": use_host_memory,
    "sglang.srt.lora.layers": never_pin,
    "sglang.srt.lora.backend.torch_backend": never_pin,
    "sglang.srt.configs.utils": skip_image_processors,  # 0.5.12 registers some that need torchvision.
    "sglang.srt.layers.logits_processor": never_pin,  # 0.5.12 pins memory whatever the device.
}


class Finder:
    """Finds SGLang's modules as usual, and gives them builtins of their own."""

    def __init__(self):
        self.missing = {name for name in GPU_ONLY if importlib.util.find_spec(name) is None}
        self.builtins = None

    def import_(self, name, globals=None, locals=None, fromlist=(), level=0):
        package = name.partition(".")[0]
        if (level == 0 and package in self.missing) or name.endswith(GPU_ONLY_MODULES):
            return placeholder(name if fromlist else package)
        return builtins.__import__(name, globals, locals, fromlist, level)

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] != "sglang":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        self.builtins = self.builtins or vars(builtins) | {"__import__": self.import_}
        execute = spec.loader.exec_module

        def exec_module(module):
            module.__builtins__ = self.builtins
            if name in BEFORE_IMPORT:
                BEFORE_IMPORT[name](module)
            execute(module)
            if name in AFTER_IMPORT:
                AFTER_IMPORT[name](module)

        spec.loader.exec_module = exec_module
        return spec


def install():
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if re.match(r"0\.5\.1[2-5]\b", importlib.metadata.version("sglang")):
        # Unused, but by default 10,000 above the server's port, which is refused for the highest free ports.
        os.environ.setdefault("SGLANG_GRPC_PORT", "1")
    # Without cached bytecode, each process of an engine spends most of its start compiling.
    sys.dont_write_bytecode = False
    sys.meta_path.insert(0, Finder())
