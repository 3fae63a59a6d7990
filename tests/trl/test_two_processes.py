"""Two training processes on Gloo, through Accelerate. `on_each_rank` has the assertions."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ports import free_port


@pytest.mark.parametrize(
    "names",
    [
        ["ddp", "fsdp2"],
        pytest.param(["tools", "fsdp2_embedded"], marks=pytest.mark.sweep),
        pytest.param(["fsdp2_nvfp4"], marks=pytest.mark.sweep),
        pytest.param(["fsdp2_async"], marks=pytest.mark.sweep),
    ],
    ids="+".join,
)
def test_jobs(folder, server, tmp_path, names):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "-m", "tests.trl.on_each_rank", folder, server.url, tmp_path, *names]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as launcher:
        try:
            assert launcher.wait(600) == 0
        finally:
            launcher.terminate()  # It ends its ranks, which a kill would leave behind.
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [names, names]
