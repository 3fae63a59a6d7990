"""Two ranks, started on dummy weights, commit or roll back together."""

import contextlib
import json
import os

import psutil
import pytest

import qrefit
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests import stops
from tests.sglang import servers
from tests.sglang.harness import OLD

RECIPE = qrefit.Recipe(moe=None if OLD else "mxfp4")
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank is bound to a core of its own")


def _two_ranks(checkpoint, folder, ep_size=1, **more):
    flags = launch_args(checkpoint, RECIPE, device="cpu", tp_size=2, ep_size=ep_size, load_format="dummy")
    flags |= {"custom_weight_loader": flags["custom_weight_loader"][0], "skip_server_warmup": False}
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))}
    return servers.running(servers.stock_serve(flags.pop("model_path")), folder, cores, **flags, **more)


def _send_signals(server, folders, cases, nodes=()):
    """Only the last case may kill the server."""
    expected = []
    with qrefit.connect(server.url, api_key=servers.KEY) as link:
        for checkpoint in folders:
            link.sync(Checkpoint(checkpoint))
            expected.append(server.logprobs())
    with contextlib.closing(stops.Trainer()) as trainer:
        for case in cases:
            stops.run(case, servers.Target(server, folders, expected, nodes), trainer, restart=False)


@pytest.mark.parametrize("ep_size", [1] if OLD else [1, 2])
def test_a_fault_on_one_rank_rolls_both_back(checkpoints, tmp_path, ep_size):
    folders = checkpoints("qwen3_moe")
    first, second = (dict(Checkpoint(folder).items()) for folder in folders)
    with _two_ranks(folders[0], tmp_path, ep_size) as server:
        assert "dummy weights" in server.wait().generate().text
        # SGLang's CPU kernel for experts cannot run expert parallelism, so there only bytes are compared.
        generated = server.logprobs if ep_size == 1 else list
        with qrefit.connect(server.url, RECIPE, api_key=servers.KEY, bucket_bytes=300_000) as link:
            link.sync(first)
            census, logprobs = link._census(), generated()
            assert len(census) == 2 and json.dumps(census[0]) != json.dumps(census[1])
            for rank in range(2):
                with server.fault(f"rank-{rank}"), pytest.raises(qrefit.SyncError) as error:
                    link.sync(second)
                assert error.match(f"On rank {rank}.*injected.*still serves version 1")
                assert link._census() == census and generated() == logprobs
            link.sync(second)
            assert link.verify(second) == [] and link._census() != census
            assert ep_size > 1 or generated() != logprobs
            link.sync(first)
            assert link._census() == census and generated() == logprobs
        for options in ({"delta": True}, {"transport": "broadcast"}):
            with qrefit.connect(server.url, api_key=servers.KEY, **options) as link:
                link.sync(second)
                with server.fault("rank-1"), pytest.raises(qrefit.SyncError, match=r"On rank 1.*still serves"):
                    link.sync(first)
                assert link.verify(second) == []
                link.sync(first)
                assert link._census() == census
        if ep_size == 1:
            # The other rank waits in a collective meanwhile.
            _send_signals(server, folders, [stops.Case("rank", "stop", "suspend"), stops.Case("rank", "kill", "vote")])
    # An independent reference: the same weights in transformers.
    reference = qrefit.EmbeddedEngine(folders[0], qrefit.Recipe(moe=RECIPE.moe, activations=False), device="cpu")
    expected = reference.logprobs([servers.PROMPT])[0].tolist()
    assert ep_size > 1 or logprobs[: len(expected)] == pytest.approx(expected, abs=0.05)


@pytest.mark.sweep
def test_a_signal_at_each_step_of_a_sync(checkpoints, tmp_path):
    folders = checkpoints("qwen3_moe")
    modes = ["shm", "bytes", "broadcast", "delta"]
    cases = [case for case in stops.all_cases(modes) if (case.victim, case.action) == ("rank", "stop")]
    cases += [case for case in stops.all_cases(["broadcast"]) if case.victim != "rank" and case.action == "stop"]
    with _two_ranks(folders[0], tmp_path) as server:
        _send_signals(server.wait(), folders, [*cases, stops.Case("front", "kill", "rebuild+1")])


@pytest.mark.sweep
def test_a_rank_that_another_launcher_started(checkpoints, tmp_path):
    """As on a second host. It is no child of the front end, so only its pulse tells of it."""
    folders, shared = checkpoints("qwen3_moe"), {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{servers.free_port()}"}
    cases = [("rank", "stop", "suspend"), ("rank", "nap", "suspend"), ("rank", "stop", "vote")]
    with (
        _two_ranks(folders[0], tmp_path, node_rank=0, **shared) as server,
        _two_ranks(folders[0], tmp_path, node_rank=1, **shared) as node,
    ):
        stranger = psutil.Process(servers.Target(server.wait(), folders, None, [node]).ranks[1])
        stranger.suspend()  # Before the first handshake, when it has no pulse yet.
        with pytest.raises(qrefit.SyncError, match="has not finished one step in 5 s"):
            qrefit.connect(server.url, api_key=servers.KEY, lease_seconds=0.5)
        stranger.resume()
        _send_signals(server, folders, [stops.Case(*case) for case in cases], [node])
