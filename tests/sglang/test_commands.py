"""The commands, on real engines."""

import json
import time

from typer.testing import CliRunner

from qrefit._cli import app
from tests.sglang.harness import OLD
from tests.sglang.servers import KEY, qrefit_serve, running

FORMATS = [] if OLD else ["--moe", "mxfp4"]


def qrefit(*arguments, **environment):
    return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)


def test_selftest_passes():
    result = qrefit("selftest", *FORMATS, "--syncs", "5", "--json", "--device", "cpu")
    assert result.exit_code == 0, result.output
    outcome = json.loads(result.stdout)
    assert outcome["recipe"]["moe"] == (None if OLD else "mxfp4")
    decodes = [check["detail"] for check in outcome["checks"] if "decoding" in check["name"]]
    assert decodes == ["32 of 32 tokens agree, logprobs within 0.0000"] * 4


def test_a_server_on_dummy_weights_syncs_its_checkpoint_and_takes_a_push(checkpoints, tmp_path):
    a, b = checkpoints("qwen3_moe")
    with running(qrefit_serve(a, *FORMATS), tmp_path, load_format="dummy") as server:
        url, deadline = server.wait().url, time.monotonic() + 300
        while "as version" not in (log := server.log.read_text()):
            assert "first sync failed" not in log and time.monotonic() < deadline, log
            time.sleep(0.2)
        assert server.generate().ok
        assert qrefit("verify", a, url, "--api-key", KEY).exit_code == 0

        unlike = qrefit("verify", b, url, "--json", QREFIT_API_KEY=KEY)
        assert unlike.exit_code == 1
        assert "model.layers.1.mlp.experts.w2_weight" in json.loads(unlike.stdout)["differing"]
        refused = qrefit("push", b, url)
        assert (refused.exit_code, refused.stdout) == (1, "")
        assert "key" in refused.stderr

        report = json.loads(qrefit("push", b, url, "--json", QREFIT_API_KEY=KEY).stdout)
        assert str(report["version"]) == server.version()
        assert json.loads(qrefit("verify", b, url, "--json", QREFIT_API_KEY=KEY).stdout)["equal"]
