"""`qrefit selftest --engine vllm`."""

import json
import os
import subprocess
import sys

import pytest
import transformers

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.mark.sweep  # Three checks under Triton's interpreter, which cannot compute the default model's BF16.
def test_the_selftest_passes(tmp_path):
    transformers.Qwen3Config(**SIZES, architectures=["Qwen3ForCausalLM"], dtype="float16").save_pretrained(tmp_path)
    command = [sys.executable, "-c", "from qrefit._cli import main; main()", "selftest", "--engine", "vllm", "--json"]
    command += ["--model", tmp_path, "--linear", "mxfp8", "--syncs", "2", "--block-size", "16"]
    command += ["--kernel-config", '{"enable_jit_warmup": false}']
    # A check's eight prompts would take three minutes each time.
    (tmp_path / "sitecustomize.py").write_text("from qrefit._check import subject; subject.PROMPTS = 2")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    outcome = json.loads(result.stdout)
    assert "vllm" in outcome and outcome["recipe"]["linear"] == "mxfp8"
    decodes = [check["detail"] for check in outcome["checks"] if "decoding" in check["name"]]
    assert decodes == ["32 of 32 tokens agree, logprobs within 0.0000"] * 4
    assert sum(check["name"].endswith("transformers") for check in outcome["checks"]) == 3
