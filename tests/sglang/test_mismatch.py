"""`qrefit mismatch --url`, against a real server."""

import json

from typer.testing import CliRunner

from qrefit._cli import app
from tests.sglang import servers
from tests.sglang.harness import OLD


def test_a_server_is_measured_under_its_recipe_and_keeps_its_weights_unless_asked(checkpoints, tmp_path):
    served, other = checkpoints("qwen3_moe", loud_experts=True)
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"input_ids": list(range(n + 3, 2 * n + 6))}) + "\n" for n in range(8)))
    with servers.running(servers.qrefit_serve(served, *([] if OLD else ["--moe", "mxfp4"])), tmp_path) as server:
        options = ["--url", server.wait().url, "--api-key", servers.KEY, "--prompts", str(prompts)]

        def run(model, *more):
            arguments = ["mismatch", str(model), *options, "--sequences", "16", "--max-tokens", "16", *more]
            return CliRunner().invoke(app, arguments, catch_exceptions=False)

        report = json.loads(run(served, "--json").stdout)
        if OLD:
            assert report["floor"]["engine"] == server.url and not report["recipes"]
            assert 0 < report["floor"]["without_qat"]["k3"] < 1e-3
        else:
            (result,) = report["recipes"]
            assert (result["name"], report["floor"]["engine"]) == ("mxfp4 experts, weight-only", "embedded")
            assert 0 < result["with_qat"]["k3"] < result["without_qat"]["k3"] / 3

        refused = run(other)
        assert refused.exit_code == 1 and "--sync" in refused.stderr and server.version() == "0"
        synced = run(other, "--sync")
        assert synced.exit_code == 0 and server.version() == "1"
        assert ("The floor is the embedded engine's" in synced.stdout) != OLD
