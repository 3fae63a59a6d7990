"""Runs one command as two ranks of a job."""

import subprocess
from pathlib import Path

import pytest


def run_on_two_ranks(command, environment, folder, seconds):
    """Fails with both ranks' output unless both succeed. `folder` takes their logs."""
    logs, ranks = [folder / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                own = environment | {"RANK": str(rank)}
                ranks.append(
                    subprocess.Popen(command, env=own, cwd=Path(__file__).parents[1], stdout=file, stderr=file)
                )
        codes = [rank.wait(seconds) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if codes != [0, 0]:
        pytest.fail("\n".join(log.read_text() for log in logs), pytrace=False)
