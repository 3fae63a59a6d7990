"""The commands, on real engines."""

import json
import time

import pytest
import transformers
from typer.testing import CliRunner

from qrefit._cli import app
from tests.sglang.harness import OLD
from tests.sglang.servers import KEY, qrefit_serve, running

FORMATS = [] if OLD else ["--moe", "mxfp4"]
DEEP = {"num_hidden_layers": 48, "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
DEEP |= {"num_experts": 4, "num_experts_per_tok": 2, "dtype": "bfloat16"}


def qrefit(*arguments, **environment):
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)


@pytest.mark.parametrize("shrunken", [pytest.param(False, marks=pytest.mark.sweep) if OLD else True])
def test_selftest_passes(shrunken, tmp_path):
    """One version runs the default model, and the other a shrunken copy of a larger one."""
    transformers.Qwen3MoeConfig(**DEEP, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(tmp_path)
    model = ["--model", tmp_path] if shrunken else []
    result = qrefit("selftest", *model, *FORMATS, "--syncs", "5", "--json", "--device", "cpu", QREFIT_TEST_FORK="1")
    assert result.exit_code == 0, result.output
    outcome = json.loads(result.stdout)
    assert outcome["recipe"]["moe"] == (None if OLD else "mxfp4")
    decodes = [check["detail"] for check in outcome["checks"] if "decoding" in check["name"]]
    assert decodes == ["32 of 32 tokens agree, logprobs within 0.0000"] * 4
    assert sum(check["name"].endswith("transformers") for check in outcome["checks"]) == 3


def test_a_server_on_dummy_weights_syncs_its_checkpoint_and_takes_a_push(checkpoints, tmp_path):
    a, b = checkpoints("qwen3_moe")
    with running(qrefit_serve(a, *FORMATS), tmp_path, fresh=True, load_format="dummy") as server:
        url, deadline = server.wait().url, time.monotonic() + 300
        while "as version" not in (log := server.log.read_text()):
            assert "first sync failed" not in log and time.monotonic() < deadline, log
            time.sleep(0.2)
        assert server.generate().ok
        assert qrefit("verify", a, url, "--api-key", KEY).exit_code == 0
        assert qrefit("check", a, url, "--api-key", KEY).exit_code == 0
        assert "does not compute this model" in qrefit("check", b, url, "--api-key", KEY).stderr

        unlike = qrefit("verify", b, url, "--json", QREFIT_API_KEY=KEY)
        assert unlike.exit_code == 1
        assert "model.layers.1.mlp.experts.w2_weight" in json.loads(unlike.stdout)["differing"]
        refused = qrefit("push", b, url)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "key" in refused.stderr

        report = json.loads(qrefit("push", b, url, "--json", QREFIT_API_KEY=KEY).stdout)
        assert str(report["version"]) == server.version()
        assert json.loads(qrefit("verify", b, url, "--json", QREFIT_API_KEY=KEY).stdout)["equal"]
