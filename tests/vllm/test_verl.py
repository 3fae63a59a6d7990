"""verl's own `main_ppo` takes three GRPO steps on real Ray, with vLLM. `make test-verl-vllm` installs both."""

import importlib.metadata

import pytest

if not any(importlib.metadata.distributions(name="verl")):
    pytest.skip("needs verl", allow_module_level=True)

from tests.sglang import verl_loop

pytestmark = verl_loop.needs_a_namespace

FLAGS = {"kv_cache_memory_bytes": 4_000_000, "block_size": 16}
# Triton's interpreter cannot compute in BF16, and runs no kernel for experts.
DENSE = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "float16", "num_hidden_layers": 1}
VLLM = verl_loop.Engine("vllm", "vllm.entrypoints.cli.serve", FLAGS, DENSE)
SMALL = ["rollout.dtype=float16", "rollout.enforce_eager=true", "rollout.max_model_len=64"]
SMALL += ["actor.fsdp_config.mixed_precision.param_dtype=fp16"]
SMALL += ["rollout.max_num_seqs=4", "rollout.max_num_batched_tokens=64"]


def test_shards_reach_a_server_that_sleeps_between_the_steps():
    qat = ["rollout.quantization={linear: mxfp8}", "actor.qat.enable=true", "actor.qat.mode=rollout"]
    run = verl_loop.run(VLLM, *SMALL, *qat, others=["data.max_response_length=4"])
    verl_loop.assert_follows(run)
    assert "qrefit/check_k3" in run.metrics[0]
    assert max(each["rollout_corr/k3_kl"] for each in run.metrics) < 1e-4  # Both sides compute in float16.
