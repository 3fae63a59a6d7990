"""Engines with data parallelism follow transformers from A to B and back, and commit or roll back as one."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import qrefit
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests.sglang import servers
from tests.sglang.harness import OLD

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank is bound to a core of its own")

RECIPE = qrefit.Recipe(moe=None if OLD else "mxfp4")
ATTENTION = {"tp_size": 2} | ({"dp_size": 2, "enable_dp_attention": True} if OLD else {"attn_dp_size": 2})
AS_JOBS_DO = ATTENTION | {"moe_dense_tp_size": 1, "enable_dp_lm_head": True}
TOPOLOGIES = [
    pytest.param({"dp_size": 2}, id="replicas"),
    pytest.param(AS_JOBS_DO, id="attention groups with heads of their own"),
    pytest.param(ATTENTION, id="attention groups", marks=pytest.mark.sweep),
    pytest.param(AS_JOBS_DO | {"nnodes": 2}, id="attention groups on two nodes", marks=pytest.mark.sweep),
]


@contextlib.contextmanager
def launched(checkpoint, folder, topology):
    flags = launch_args(checkpoint, RECIPE, device="cpu", load_format="dummy", **topology)
    flags["custom_weight_loader"] = flags["custom_weight_loader"][0]
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))}
    command, nodes = servers.stock_serve(flags.pop("model_path")), [{}]
    if "nnodes" in topology:
        address = f"127.0.0.1:{servers.free_port()}"
        nodes = [{"node_rank": rank, "dist_init_addr": address} for rank in range(topology["nnodes"])]
    with contextlib.ExitStack() as stack:
        first, *_ = (stack.enter_context(servers.running(command, folder, cores, **flags, **node)) for node in nodes)
        yield first.wait()


def answer(server, group):
    """The version and the prompt's logprobs, from one data-parallel group."""
    reply = server.generate(logprob_start_len=0, routed_dp_rank=group)
    assert reply.ok, reply.text
    info = reply.json()["meta_info"]
    assert info["dp_rank"] == group
    return int(info["weight_version"]), [entry[0] for entry in info["input_token_logprobs"][1:]]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_every_group_serves_one_version(checkpoints, tmp_path, topology):
    folders = checkpoints("qwen3_moe")
    weights = [dict(Checkpoint(folder).items()) for folder in folders]
    recipe = qrefit.Recipe(moe=RECIPE.moe, activations=False)
    expected = [
        qrefit.EmbeddedEngine(each, recipe, device="cpu").logprobs([servers.PROMPT])[0].tolist() for each in folders
    ]
    assert expected[0] != pytest.approx(expected[1], abs=0.1)

    def version_of(group):
        version, values = answer(server, group)
        assert values == pytest.approx(expected[version % 2], abs=0.05)
        return version

    def three_versions(group):
        seen = set()
        while len(seen) < 3:
            seen.add(version_of(group))

    with (
        launched(folders[0], tmp_path, topology) as server,
        qrefit.connect(server.url, api_key=servers.KEY, bucket_bytes=300_000) as link,
    ):
        for version in (2, 3, 4):
            report = link.sync(weights[version % 2], version=version)
            assert [version_of(group) for group in range(2)] == [version] * 2
        # Attention groups each hold half of every expert, and replicas hold everything.
        assert len(report.bytes_by_rank) == 2 and (max(report.bytes_by_rank) < report.bytes_sent) == (
            "tp_size" in topology
        )
        census = link._census()
        with server.fault("rank-1"), pytest.raises(qrefit.SyncError, match=r"On rank 1.*injected.*serves version 4"):
            link.sync(weights[1])
        assert link._census() == census and [version_of(group) for group in range(2)] == [4, 4]
        assert link.verify(weights[0]) == []

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(three_versions, group) for group in range(2)]
            try:
                while not all(client.done() for client in clients):
                    version += 1
                    link.sync(weights[version % 2], version=version)
            finally:
                server.stop()  # If a sync has failed, the clients would never end.
        for client in clients:
            client.result()
