"""Engines with data or pipeline parallelism follow transformers from A to B and back, as one transaction."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

import qrefit
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests import stops
from tests.sglang import servers
from tests.sglang.harness import OLD, since
from tests.sglang.test_server import LONG, stream
from tests.sglang.tiny_models import DENSE, HEADS, build

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank is bound to a core of its own")

RECIPE = qrefit.Recipe(moe=None if OLD else "mxfp4")
ATTENTION = {"tp_size": 2} | ({"dp_size": 2, "enable_dp_attention": True} if OLD else {"attn_dp_size": 2})
AS_JOBS_DO = ATTENTION | {"moe_dense_tp_size": 1, "enable_dp_lm_head": True}
TOPOLOGIES = [
    pytest.param({"dp_size": 2}, id="replicas"),
    pytest.param(AS_JOBS_DO, id="attention groups with heads of their own"),
    pytest.param(ATTENTION | {"enable_dp_attention_local_control_broadcast": True}, id="groups that hear apart"),
    pytest.param({"pp_size": 2}, id="stages", marks=pytest.mark.skipif(OLD, reason="it is refused")),
    pytest.param(ATTENTION, id="attention groups", marks=pytest.mark.sweep),
]


@contextlib.contextmanager
def launched(checkpoint, folder, topology, recipe=RECIPE, models=None):
    """`models` names SGLang's model files that the test environment leaves out. A `capability` is claimed."""
    claimed = topology.get("capability")
    flags = launch_args(checkpoint, recipe, device=None if claimed else "cpu", **{"load_format": "dummy"} | topology)
    flags["device"] = "cpu"
    flags["custom_weight_loader"] = flags["custom_weight_loader"][0]
    count = topology.get("tp_size", 1) * topology.get("pp_size", 1)
    if since("0.5.19") and "enable_dp_attention" not in topology:
        count *= topology.get("dp_size", 1)
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:count]))}
    environment = cores | ({"QREFIT_TEST_MODELS": models} if models else {})
    environment |= {"QREFIT_TEST_CAPABILITY": str(list(claimed))} if claimed else {}
    with servers.running(
        servers.stock_serve(flags.pop("model_path")), folder, environment, bool(models), **flags
    ) as server:
        yield server.wait()


def answer(server, group):
    """The version and the prompt's logprobs, from one data-parallel group or from any."""
    reply = server.generate(logprob_start_len=0, routed_dp_rank=group)
    assert reply.ok, reply.text
    info = reply.json()["meta_info"]
    assert info.get("dp_rank") == group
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
        version, values = answer(server, None if "pp_size" in topology else group)
        assert values == pytest.approx(expected[version % 2], abs=0.05)
        return version

    # 0.5.12 gathers its attention groups with a GPU kernel, so there only bytes are compared.
    groups = range(0 if "enable_dp_attention" in topology else 2)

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
            assert all(version_of(group) == version for group in groups) and link.verify(weights[version % 2]) == []
        holds_all = [size == report.bytes_sent for size in report.bytes_by_rank]
        assert holds_all == [topology == {"dp_size": 2}] * 2
        census = link._census()
        with server.fault("rank-1"), pytest.raises(qrefit.SyncError, match=r"On rank 1.*injected.*serves version 4"):
            link.sync(weights[1])
        assert link._census() == census and all(version_of(group) == 4 for group in groups)

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(three_versions, group) for group in groups]
            try:
                while not all(client.done() for client in clients):
                    version += 1
                    link.sync(weights[version % 2], version=version)
            finally:
                server.stop()  # If a sync has failed, the clients would never end.
        for client in clients:
            client.result()


def _qwen3_tied():
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**DENSE | {"tie_word_embeddings": True}, **HEADS))


@pytest.mark.skipif(OLD, reason="it is refused")
def test_stages_with_a_tied_head_running_requests_and_a_stopped_rank(tmp_path):
    folders, recipe = [tmp_path / name for name in "ab"], qrefit.Recipe()
    for seed, folder in enumerate(folders):
        build(_qwen3_tied, seed).save_pretrained(folder)
    weights = [dict(Checkpoint(folder).items()) for folder in folders]
    engines = (qrefit.EmbeddedEngine(each, recipe, device="cpu") for each in folders)
    expected = [engine.logprobs([servers.PROMPT])[0].tolist() for engine in engines]
    with launched(folders[0], tmp_path, {"pp_size": 2}, recipe) as server:
        for in_flight in ("drain", "abort", "continue"):
            with qrefit.connect(server.url, api_key=servers.KEY, in_flight=in_flight) as link:
                link.sync(weights[0], version=0)
                chunks = stream(server)
                link.sync(weights[1])
            last = list(chunks)[-1]["meta_info"]
            assert (last["completion_tokens"] == LONG) == (in_flight != "abort")
            assert last["weight_version"] == ("1" if in_flight == "continue" else "0")
            assert answer(server, None)[1] == pytest.approx(expected[1], abs=0.05)
        with qrefit.connect(server.url, api_key=servers.KEY) as link:
            server.post("/release_memory_occupation").raise_for_status()
            server.post("/resume_memory_occupation", tags=["weights"]).raise_for_status()
            link.sync(weights[0])
            server.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"]).raise_for_status()
            assert answer(server, None)[1] == pytest.approx(expected[0], abs=0.05)
            own = []
            for each in weights:
                link.sync(each)
                own.append(server.logprobs())
        with contextlib.closing(stops.Trainer()) as trainer:
            # This step falls on the last stage, which the first does not wait for.
            stops.run(stops.Case("rank", "stop", "rebuild+1"), servers.Target(server, folders, own), trainer)


def _glm4_tied():
    config = transformers.Glm4Config(**DENSE | {"tie_word_embeddings": True}, **HEADS)
    return transformers.Glm4ForCausalLM(config)


@pytest.mark.sweep
@pytest.mark.skipif(OLD, reason="it is refused")
def test_a_tied_head_that_the_last_stage_does_not_load_is_refused(tmp_path):
    build(_glm4_tied, 0).save_pretrained(tmp_path / "model")
    with (
        launched(tmp_path / "model", tmp_path, {"pp_size": 2}, qrefit.Recipe(), models="glm4") as server,
        qrefit.connect(server.url, api_key=servers.KEY) as link,
        pytest.raises(qrefit.SyncError, match=r"On rank 1.*head is tied"),
    ):
        link.sync(Checkpoint(tmp_path / "model"))
