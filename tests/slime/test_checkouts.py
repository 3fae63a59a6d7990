"""slime's and miles's own arguments, engines and Megatron actors, for three steps of GRPO into real SGLang.

These need one of SGLang's environments, and folders of source: QREFIT_TEST_SLIME or QREFIT_TEST_MILES, and
QREFIT_TEST_MEGATRON for Megatron-LM. docs/slime.md names the commits.
"""

import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qrefit.integrations import miles, slime
from qrefit.integrations._slimelike import framework

HERE = Path(__file__).parent
NEAR = 0.04  # The mean distance between logprobs that BF16's rounding explains.
MODEL = """
    --num-layers 2 --hidden-size 256 --ffn-hidden-size 256 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --kv-channels 64 --qk-layernorm --disable-bias-linear --normalization RMSNorm
    --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 10000 --swiglu --vocab-size 256
    --untie-embeddings-and-output-weights --num-experts 4 --moe-router-topk 4 --moe-ffn-hidden-size 128
    --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0 --attention-dropout 0 --hidden-dropout 0
    --init-method-std 0.08 --spec tests.slime.on_a_cpu layer_spec --transformer-impl local
    --use-cpu-initialization --no-rope-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --distributed-backend gloo
"""
JOB = """
    --actor-num-nodes 1 --actor-num-gpus-per-node 2 --num-gpus-per-node 2 --rollout-num-gpus-per-engine 1
    --num-rollout 3 --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4 --micro-batch-size 1
    --lr 1e-3 --lr-decay-style constant --data-pad-size-multiplier 4 --update-weight-buffer-size 300000
    --custom-megatron-init-path tests.slime.train.own_init --advantage-estimator gspo
"""
PLACES = {
    "colocated": "--colocate --use-kl-loss --tensor-model-parallel-size 2 --sequence-parallel "
    "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1",
    "separate": "--rollout-num-gpus 1 --pipeline-model-parallel-size 2 --sglang-load-format dummy",
}


@pytest.fixture(scope="module", params=["slime", "miles"])
def name(request):
    for variable in (f"QREFIT_TEST_{request.param.upper()}", "QREFIT_TEST_MEGATRON"):
        if not os.environ.get(variable):
            pytest.skip(f"needs a checkout in {variable}: {request.param} has no such release on PyPI")
    if not any(importlib.metadata.distributions(name="sglang")):
        pytest.skip("needs SGLang")
    return request.param


@pytest.fixture(scope="module")
def checkpoint(name, tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("checkpoint")
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(**sizes, **experts, num_attention_heads=4, num_key_value_heads=2)
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(256)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0").save_pretrained(folder)
    return folder


def launch(name, checkpoint, folder, ours, theirs):
    """Returns the job's status, its output, and a function that lists its events of one kind."""
    from tests.sglang import harness, servers

    # Only their packages, since a checkout's `tests` would hide ours.
    for package in (name, f"{name}_plugins", "megatron"):
        checkout = os.environ[f"QREFIT_TEST_{package.removesuffix('_plugins').upper()}"]
        (folder / package).symlink_to(Path(checkout, package).resolve())
    paths = [servers.FAULTS, folder]
    events, log = folder / "events", folder / "job.log"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, *filter(None, [os.environ.get("PYTHONPATH")])])),
        "QREFIT_TEST_FRAMEWORK": name,
        "QREFIT_TEST_EVENTS": str(events),
        "QREFIT_TEST_FAULTS": str(folder),
        "QREFIT_TEST_FORK": "1",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "WANDB_MODE": "disabled",
        "HF_HUB_OFFLINE": "1",
        f"{name.upper()}_HOST_IP": "127.0.0.1",  # Or it looks for its address by a route to the internet.
    }
    flags = harness.cpu_flags(sleep_on_idle=True, skip_server_warmup=False)  # The frameworks always skip that.
    flags |= {} if harness.OLD else {"admin_api_key": servers.KEY}
    engines = [each.replace("--", "--sglang-") for each in servers.command_line(flags)]
    start = f"from tests.slime.on_a_cpu import before_imports; before_imports({name!r}); "
    start += f"from qrefit.integrations.{name} import main; main()"
    command = [sys.executable, "-c", start, *ours.split(), HERE / "train.py", *f"{MODEL} {JOB} {theirs}".split()]
    command += ["--hf-checkpoint", checkpoint, "--ref-load", checkpoint, *engines]
    events.touch()
    with log.open("w") as file:
        job = subprocess.Popen(
            command, env=environment, cwd=HERE.parents[1], stdout=file, stderr=file, start_new_session=True
        )
    try:
        status = job.wait(800)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    noted = [json.loads(line) for line in events.read_text().splitlines()]
    return status, log.read_text(), lambda kind: [each for each in noted if each["kind"] == kind]


def distance(batch, first, second):
    return (torch.tensor(batch[first]) - torch.tensor(batch[second])).abs().mean().item()


@pytest.mark.parametrize("place", PLACES)
def test_each_rollout_comes_from_the_policy_that_trains_on_it(name, place, checkpoint, tmp_path):
    from tests.sglang.harness import OLD

    recipe = "" if OLD else "--moe mxfp4"  # Only this format of this release generates on a CPU.
    status, output, events = launch(name, checkpoint, tmp_path, f"{recipe} --qat", PLACES[place])
    assert status == 0, output[-8000:]
    assert len(events("own_init")) == 2
    # A refusal whose flag the framework spells otherwise would never be raised.
    refusals = (*framework._REFUSALS, *{"slime": slime._Slime, "miles": miles._Miles}[name].refusals)
    flags = {each.flag for each in refusals} - {"--cluster-backend", "--deploy-component"}  # A later miles has these.
    assert {flag[2:].replace("-", "_") for flag in flags} <= set(events("arguments")[0]["names"])
    assert [set(each["versions"]) for each in events("rollout")] == [{"1"}, {"2"}, {"3"}]
    assert {each["perf/qrefit_version"] - each["step"] for each in events("metrics")} == {1}
    [dead] = events("dead")
    assert all(error.startswith("SyncError") and "127.0.0.1" in error for error in dead["errors"])

    batches = events("batch")
    assert {batch["step"] for batch in batches} == {0, 1, 2}
    for batch in batches:
        assert distance(batch, "log_probs", "rollout_log_probs") < NEAR
    if place == "colocated":
        first, last = batches[0], batches[-1]
        assert distance(last, "ref_log_probs", "rollout_log_probs") > 2 * NEAR  # So a stale engine would show.
        # At first the reference has the policy's weights, and differs only in having no QAT.
        unrounded = distance(first, "ref_log_probs", "log_probs")
        assert unrounded > 2 * NEAR if recipe else unrounded == 0
