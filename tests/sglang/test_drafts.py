"""A draft is refitted with its model if the trainer has it, and is otherwise kept.

Speculative decoding needs compiled kernels, so here live tensors are compared, and no tokens.
"""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

import qrefit
from qrefit._transaction.rank import _describe
from qrefit._weights import Checkpoint
from tests.sglang import servers, tiny_drafts
from tests.sglang.harness import OLD
from tests.sglang.test_topologies import AS_JOBS_DO, launched

MTP = tiny_drafts.CHAIN | {"speculative_algorithm": "EAGLE"}
FP8 = qrefit.Recipe("fp8", "fp8")


def _hash(tensor):
    return _describe(tensor)[1]


def _drafts(link):
    """Each rank's own tensors of the draft, with their addresses."""
    ranks = link._census()
    own = [{place for name, (place, _) in rank.items() if not name.startswith("draft.")} for rank in ranks]
    return [
        {name: each for name, each in rank.items() if name.startswith("draft.") and each[0] not in places}
        for rank, places in zip(ranks, own, strict=True)
    ]


def _held(link, name):
    return link._census()[-1][name][1]


def _sleep(server):
    server.post("/release_memory_occupation").raise_for_status()
    server.post("/resume_memory_occupation").raise_for_status()


@pytest.mark.parametrize(
    ("family", "topology", "sent", "live"),
    [
        ("deepseek_mtp", {}, "model.layers.2.eh_proj.weight", "draft.model.eh_proj.weight"),
        pytest.param(
            "qwen_mtp",
            AS_JOBS_DO | {"ep_size": 2},
            "mtp.fc.weight",
            "draft.fc.weight",
            marks=pytest.mark.skipif(OLD or len(os.sched_getaffinity(0)) < 2, reason="it needs 1.0.1, and two cores"),
        ),
    ],
)
def test_a_draft_in_the_checkpoint(tmp_path, family, topology, sent, live):
    (a, draft_a), (b, draft_b) = (getattr(tiny_drafts, family)(seed, tmp_path / str(seed)) for seed in (0, 1))
    last = f"rank-{topology.get('tp_size', 1) - 1}"
    with launched(tmp_path / "0", tmp_path, MTP | topology) as server:
        for options in ({}, {"delta": True}, {"on_failure": "block"}):
            with qrefit.connect(server.url, api_key=servers.KEY, bucket_bytes=300_000, **options) as link:
                # The model is a dummy at first, and the draft as SGLang's own loader left it.
                cold = _drafts(link)
                assert _held(link, live) == _hash(draft_a[sent])
                without = link.sync(b).bytes_sent
                assert _drafts(link) == cold and link.verify(b | draft_a) == []
                assert _held(link, "draft.model.embed_tokens.weight") == _held(link, "model.embed_tokens.weight")

                link.sync(iter((b | draft_b).items()))
                trained, census = _drafts(link), link._census()
                assert _held(link, live) == _hash(draft_b[sent]) and link.verify(b | draft_b) == []
                assert live in link.verify(b | draft_a) and link.verify(b) == []
                with pytest.raises(qrefit.SyncError, match=r"all of the draft, or none.*serves version"):
                    link.sync(a | {sent: draft_a[sent]})
                with server.fault(last, "draft"), pytest.raises(qrefit.SyncError, match="injected"):
                    link.sync(a | draft_a)
                assert _drafts(link) == trained
                assert link._census() == census or options.get("on_failure") == "block"

                link.sync(a)
                _sleep(server)
                link.sync(a)
                assert _drafts(link) == trained and link.verify(a | draft_b) == []
                assert link.sync(a | draft_a).bytes_sent > (0 if "delta" in options else without)
                assert _drafts(link) == cold


@pytest.mark.parametrize(
    ("family", "algorithm", "live"),
    [("llama_eagle", "EAGLE", "model.fc.weight"), pytest.param("llama_eagle3", "EAGLE3", "lm_head.weight")],
)
def test_a_draft_with_a_checkpoint_of_its_own(tmp_path, family, algorithm, live):
    (a, draft_a), (b, draft_b) = (getattr(tiny_drafts, family)(seed, tmp_path / str(seed)) for seed in (0, 1))
    rows = torch.arange(0, tiny_drafts.VOCABULARY, 2)
    flags = MTP | {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(tmp_path / "0" / "draft")}
    if algorithm == "EAGLE":
        torch.save(rows, tmp_path / "tokens.pt")
        flags["speculative_token_map"] = str(tmp_path / "tokens.pt")
    with (
        launched(tmp_path / "0", tmp_path, flags | {"load_format": "auto"}, qrefit.Recipe()) as server,
        qrefit.connect(server.url, api_key=servers.KEY) as link,
    ):
        cold = link._census()
        link.sync(b | draft_b)
        assert _held(link, f"draft.{live}") == _hash(draft_b[f"draft.{live.removeprefix('model.')}"])
        assert _held(link, "draft.model.embed_tokens.weight") == _hash(b["model.embed_tokens.weight"])
        if algorithm == "EAGLE":
            assert _held(link, "draft.lm_head.weight") == _hash(b["lm_head.weight"][rows])
        assert link.verify(b | draft_b) == []
        _sleep(server)
        link.sync(a | draft_a)
        assert link._census() == cold


def _in_fp8(folder, draft, target):
    """As DeepSeek's are published: the draft's projections are in FP8 too."""
    qrefit.save(folder, FP8, target, dialect="sglang")
    tensors = dict(Checkpoint(target).items())
    for name, tensor in draft.items():
        if name.endswith(("_proj.weight", "_with_mqa.weight")) and "eh_proj" not in name:
            quantized = qrefit.quantize(tensor, "fp8")
            tensors |= {name: quantized.data, f"{name}_scale_inv": quantized.scale}
    config = json.loads((folder / "config.json").read_text())
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (folder / "fp8").mkdir()
    (folder / "fp8" / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    save_file(tensors, folder / "fp8" / "model.safetensors", {"format": "pt"})
    return folder / "fp8"


@pytest.mark.skipif(OLD or len(os.sched_getaffinity(0)) < 2, reason="it needs 1.0.1, and two cores")
def test_deepseek_as_jobs_launch_it_on_hopper(tmp_path):
    """FP8 with its draft, in DeepEP's layers. Each version is compared with a cold load of its FP8 checkpoint."""
    flags = MTP | AS_JOBS_DO | {"ep_size": 2, "moe_a2a_backend": "deepep", "capability": (9, 0), "load_format": "auto"}
    weights, cold = [], []
    for seed in (0, 1):
        own, draft = tiny_drafts.deepseek_mtp(seed, folder := tmp_path / str(seed))
        weights.append(own | draft)
        with (
            launched(_in_fp8(folder, draft, tmp_path / f"export-{seed}"), folder, flags, FP8) as server,
            qrefit.connect(server.url, api_key=servers.KEY) as link,
        ):
            cold.append(_contents(link))
            for which in (0, 1) if seed else ():
                report = link.sync(weights[which])
                assert _contents(link) == cold[which] and max(report.bytes_by_rank) < report.bytes_sent
            if seed:
                with server.fault("rank-1", "draft"), pytest.raises(qrefit.SyncError, match="injected"):
                    link.sync(weights[0])
                assert _contents(link) == cold[1]
    experts = "draft.model.decoder.mlp.experts.w13_weight_scale_inv"
    assert len({rank[experts] for version in cold for rank in version}) == 4


def _contents(link):
    return [{name: digest for name, (_, digest) in rank.items()} for rank in link._census()]
