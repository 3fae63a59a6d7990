"""The example trainer, against a real model that `qrefit serve` serves."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.sglang import servers
from tests.sglang.harness import OLD

EXAMPLE = Path(__file__).parents[2] / "examples" / "sync_to_sglang.py"


@pytest.mark.pretrained
@pytest.mark.skipif(OLD, reason="one version is enough for the slowest test")
def test_the_answer_changes_after_training_and_a_sync(tmp_path):
    command = servers.qrefit_serve("HuggingFaceTB/SmolLM2-135M-Instruct")
    with servers.running(command, tmp_path, skip_tokenizer_init=False, admin_api_key=False) as server:
        result = subprocess.run([sys.executable, EXAMPLE, server.wait().url], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, k3, *_, after = result.stdout.strip().splitlines()
    assert float(k3.removeprefix("k3 against the server: ")) < 0.01
    assert "Paris" in before and "Lyon" in after and "Paris" not in after
