"""Refits a tiny model of each family in a real engine, and checks the engine against transformers.

python -m tests.gpu_families [--engine vllm]   # on this GPU, with CUDA graphs; prints the support table's rows
python -m tests.gpu_families llama:fp8 smollm2:mxfp8 qwen3_moe:mxfp4:2     # family:[linear+]format[:ranks]
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {"The capital of France is": "Paris", "One, two, three, four,": "five", "The opposite of hot is": "cold"}
DENSE, ROUTED = ("llama", "phi3", "gemma3"), ("qwen3_moe", "qwen3_5_moe", "glm4_moe", "mixtral")
CASES = ["deep_moe:fp8", "deep_moe:mxfp4"]  # The slowest start first.
CASES += [f"{family}:fp8" for family in DENSE + ROUTED] + [f"{family}:mxfp4" for family in ROUTED]
CASES += ["llama:mxfp8", "phi3:mxfp8", "qwen3_moe:nvfp4", "qwen3_moe:bf16", "deepseek_v3:fp8", "smollm2:mxfp8"]
CASES += ["gpt_oss:mxfp4", "qwen3_vl_moe:fp8", "deepseek_v3:int4", "qwen3_moe:int4", "deepseek_v3:fp8+mxfp4"]
VARIANTS = {
    "deepseek_v3": ("deepseek_v3", {"kv_lora_rank": 512}),  # Triton's latent attention takes no other.
    # As deep and as finely routed as Qwen3-30B-A3B, so that nearly every token meets a near tie in some router.
    "deep_moe": ("qwen3_moe", {"num_hidden_layers": 48, "num_local_experts": 128, "num_experts_per_tok": 8}),
}


# What vLLM's adapter refuses, or no dialect spells for it.
NOT_ON_VLLM = ("gpt_oss:mxfp4", "deepseek_v3:fp8+mxfp4")
GRAPHS_IN_LOG = {"sglang": "cuda graph: True", "vllm": "Capturing CUDA graphs (FULL)"}


@contextlib.contextmanager
def on_sglang(ranks, source, recipe, **given):
    """Yields the engine, and a function from prompts to their greedy continuations."""
    import sglang

    from qrefit.engines.sglang import launch_args
    from tests.sglang.harness import TEXT_ONLY, cpu_flags, gpu_flags

    flags = gpu_flags(log_level="info", decode_log_interval=8, max_mamba_cache_size=32, **TEXT_ONLY)
    if given.get("device") == "cpu":
        flags = cpu_flags(disable_hybrid_swa_memory=True, **TEXT_ONLY)
    engine = sglang.Engine(
        **launch_args(source, recipe, tp_size=ranks, disable_custom_all_reduce=True, **flags | given)
    )
    greedy = {"temperature": 0, "max_new_tokens": 6}
    try:
        yield (
            engine,
            lambda ids: [each["output_ids"] for each in engine.generate(input_ids=ids, sampling_params=greedy)],
        )
    finally:
        engine.shutdown()


@contextlib.contextmanager
def on_vllm(ranks, source, recipe, **given):
    import vllm

    from qrefit._manifest.locate import model_config
    from qrefit._selftest.on_vllm import OnVllm
    from qrefit.engines.vllm import launch_args

    config, flags = model_config(source), OnVllm().small(cpu=False) | {"kernel_config": {"enable_jit_warmup": False}}
    flags["attention_backend"] = "TRITON_MLA" if "kv_lora_rank" in config else "TRITON_ATTN"
    if "vision_config" in config:
        flags["language_model_only"], recipe = True, dataclasses.replace(recipe, frozen=["re:.*visual.*"])
    if ranks > 1:
        flags |= {
            "tensor_parallel_size": ranks,
            "distributed_executor_backend": "mp",
            "disable_custom_all_reduce": True,
        }
    llm = vllm.LLM(**launch_args(source, recipe, **flags | given))
    greedy = vllm.SamplingParams(temperature=0, max_tokens=6, detokenize=False)

    def generate(prompts):
        replies = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
        return [list(reply.outputs[0].token_ids) for reply in replies]

    try:
        yield llm, generate
    finally:
        llm.llm_engine.engine_core.shutdown()


ENGINES = {"sglang": on_sglang, "vllm": on_vllm}


def recipe_of(format):
    import qrefit

    linear, _, moe = format.rpartition("+")
    return qrefit.Recipe(linear or (None if moe.endswith("4") else moe), moe)


def refused(link, model):
    import qrefit

    try:
        link.check(model)
    except qrefit.QrefitError as error:
        assert "does not compute this model" in str(error), error
        return True
    return False


def config_of(family):
    from tests.sglang import tiny_models

    base, changes = VARIANTS.get(family, (family, {}))
    template = getattr(tiny_models, base)()
    return template.config.to_dict() | changes | {"architectures": [type(template).__name__], "dtype": "bfloat16"}


def follow(config, format, folder, running, device="cuda"):
    """Starts on A, and syncs B and A. Returns the check's worst report, and which wrong models it let pass."""
    import qrefit
    from qrefit._selftest.model import random_model
    from tests import wrong_models

    a, b = (random_model(config, seed) for seed in range(2))
    a.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    with running(folder, recipe_of(format)) as (engine, _):
        a, b = (model.to(device) for model in (a, b))
        with qrefit.connect(engine) as link:
            reports = [link.check(a)]
            link.sync(b)
            assert link.verify(b) == []
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                reports.append(link.check(b))
            if config.get("num_hidden_layers", 2) > 2:  # Rounding changes its routing so much that faults drown.
                assert any("can tell little" in str(each.message) for each in caught)
                return reports[-1], []
            faults = [wrong_models.swap_gate_and_up, wrong_models.another_activation]
            if config["model_type"] == "gpt_oss":  # Its activation is no module that could be replaced.
                faults.pop()
            if any(".experts." in name or "moe." in name for name in b.state_dict()):
                faults.append(wrong_models.stale_router)
            missed = [fault.__name__ for fault in faults if not refused(link, wrong_models.changed(b, fault))]
            link.sync(a)
            assert link.verify(a) == []
            reports.append(link.check(a))
    return max(reports, key=lambda report: report.distance / report.bound), missed


def answer(source, format, running, device="cuda"):
    """Starts on dummy weights, so that all that the engine knows has come with the sync."""
    import transformers

    import qrefit
    from tests import wrong_models

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with running(source, recipe_of(format), load_format="dummy") as (engine, generate):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16").to(device)
        with qrefit.connect(engine) as link:
            link.sync(model)
            prompts = tokenizer(list(QUESTIONS)).input_ids
            answers = list(map(tokenizer.decode, generate(prompts)))
            print(answers)
            assert all(word in text for word, text in zip(QUESTIONS.values(), answers, strict=True)), answers
            reports = [link.check(model), link.check(model, prompts)]
            faults = [wrong_models.swap_gate_and_up, wrong_models.another_activation]
            missed = [fault.__name__ for fault in faults if not refused(link, wrong_models.changed(model, fault))]
    return max(reports, key=lambda report: report.distance / report.bound), missed


def run_here(case, folder, options):
    family, format, ranks, *_ = *case.split(":"), 1
    running = functools.partial(ENGINES[options.engine], int(ranks))
    try:
        if family == "smollm2":
            report, missed = answer(options.pretrained, format, running)
        else:
            report, missed = follow(config_of(family), format, folder / "model", running)
        result = vars(report) | {"error": f"the check missed {', '.join(missed)}" if missed else None}
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    (folder / "result.json").write_text(json.dumps(result))


def run_apart(case, options):
    """In a process of its own, since an engine that dies takes its maker along. Returns a verdict and a row."""
    log = options.logs / f"{case.replace(':', '-')}.log"
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        command = [sys.executable, "-m", __spec__.name, case, "--here", folder, "--pretrained", options.pretrained]
        command += ["--engine", options.engine]
        environment = os.environ | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        limited = ["timeout", "--signal=KILL", str(options.timeout), *command]
        status = subprocess.run(limited, stdout=output, stderr=output, env=environment, check=False).returncode
        file = Path(folder) / "result.json"
        result = json.loads(file.read_text()) if file.exists() else {"error": f"it ended with status {status}"}
    if not result["error"] and GRAPHS_IN_LOG[options.engine] not in log.read_text(errors="replace"):
        result["error"] = "its log shows no CUDA graph"
    if result["error"]:
        return False, f"| {case} | FAILED: {result['error'][:400]} See {log}."
    return True, f"| {case} | {result['k3']:.2g} | {result['distance']:.2g} | {result['bound']:.2g} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--engine", choices=ENGINES, default="sglang")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="engines at a time")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each")
    parser.add_argument("--logs", type=Path, default=Path("build/families"))
    parser.add_argument("--pretrained", default=PRETRAINED, help="SmolLM2's hub id, or its folder")
    parser.add_argument("--here", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return run_here(options.cases[0], options.here, options)
    options.logs.mkdir(parents=True, exist_ok=True)
    print("| Case | k3 | Distance | Bound |\n|---|---|---|---|")
    failures, cases = 0, options.cases or [c for c in CASES if options.engine != "vllm" or c not in NOT_ON_VLLM]
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for passed, row in pool.map(lambda case: run_apart(case, options), cases):
            print(row, flush=True)
            failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
