"""An engine that serves LoRA adapters follows PEFT, through refits of its base and through new adapters."""

import os
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import qrefit
from tests.sglang import servers, tiny_models
from tests.sglang.test_server import LONG
from tests.sglang.test_topologies import launched

RANKS = min(len(os.sched_getaffinity(0)), 2)
LORA = {"enable_lora": True, "max_lora_rank": 8, "lora_backend": "torch_native", "tp_size": RANKS}
LORA["lora_target_modules"] = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]


def llama():
    """Two ranks on a CPU would pad a single key head, and not its adapter."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny_models.DENSE, **heads))


def adapted(base, seed, targets=("k_proj", "v_proj", "up_proj", "down_proj"), **options):
    """Of each fused pair or triple, some are left out."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": list(targets)} | options)
    model = peft.get_peft_model(tiny_models.build(llama, base, loud_experts=True), config).eval()
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.2)
    return model


@torch.no_grad()
def logprobs(model, tokens=servers.PROMPT):
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def served(server, name):
    reply = server.generate(1, logprob_start_len=0, lora_path=name)
    assert reply.ok, reply.text
    return pytest.approx([entry[0] for entry in reply.json()["meta_info"]["input_token_logprobs"][1:]], abs=0.02)


def sync_base(link, model):
    with model.disable_adapter():
        return link.sync(model)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    adapted(0, 5, ["q_proj", "v_proj"]).save_pretrained(folder / "first")
    flags = LORA | {"lora_paths": f"first={folder / 'first'}"}
    tiny_models.build(llama, 0).save_pretrained(folder / "base")
    with launched(folder / "base", folder, flags, qrefit.Recipe()) as server:
        yield server


@pytest.fixture
def link(server):
    with qrefit.connect(server.url, api_key=servers.KEY, bucket_bytes=300_000) as link:
        yield link


def test_the_base_is_refitted_under_a_loaded_adapter(server, link):
    for base in (0, 1, 0):
        model = adapted(base, 5, ["q_proj", "v_proj"])
        sync_base(link, model)
        assert served(server, "first") == logprobs(model) != served(server, None)
        with model.disable_adapter():
            assert served(server, None) == logprobs(model) and link.verify(model) == []
    with server.fault(f"rank-{RANKS - 1}"), pytest.raises(qrefit.SyncError, match=r"injected.*still serves"):
        sync_base(link, adapted(1, 5))
    assert served(server, "first") == logprobs(model)
    with pytest.raises(qrefit.SyncError, match="disable_adapter"):
        link.sync(model)


def test_an_adapter_is_replaced_from_a_model_a_folder_or_its_tensors(server, link, tmp_path):
    models = [adapted(0, 1), adapted(0, 2, r=8, use_rslora=True), adapted(0, 3)]
    version = sync_base(link, models[0]).version
    models[1].save_pretrained(tmp_path)
    tensors = peft.get_peft_model_state_dict(models[2])
    for model, given, alpha in zip(models, (models[0], tmp_path, tensors), (None, None, 8), strict=True):
        link.sync_lora(given, "policy", alpha=alpha)
        assert [served(server, "policy") == logprobs(each) for each in models] == [each is model for each in models]
    assert server.version() == str(version) and link.check(models[2]).k3 < 1e-3
    with pytest.raises(qrefit.QrefitError, match="does not compute this model"):
        link.check(models[0])


def test_a_request_that_runs_keeps_its_adapter(server, link):
    models = [adapted(0, 1), adapted(0, 2)]
    sync_base(link, models[0])
    link.sync_lora(models[0], "policy")

    def long_request():
        info = server.generate(LONG // 3, lora_path="policy").json()["meta_info"]
        values, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        expected = [logprobs(model, [*servers.PROMPT, *tokens])[-len(tokens) :] for model in models]
        return [list(values) == pytest.approx(each, abs=0.02) for each in expected]

    with ThreadPoolExecutor(2) as pool:
        requests, swaps = [pool.submit(long_request) for _ in range(6)], 0
        while not all(request.done() for request in requests):
            swaps += 1
            link.sync_lora(models[swaps % 2], "policy")
    assert swaps > 6 and all(sum(request.result()) == 1 for request in requests)


def test_requests_for_several_samples_keep_their_adapter(server, link):
    models = [adapted(0, 1), adapted(0, 2)]
    sync_base(link, models[0])
    link.sync_lora(models[0], "policy")
    sampling = {"temperature": 0, "max_new_tokens": LONG // 6, "ignore_eos": True, "n": 2}
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.generate, lora_path="policy", sampling_params=sampling)
        while not request.done():
            link.sync_lora(models[1], "policy")
    first, second = (each["output_ids"] for each in request.result().json())
    assert first == second and len(first) == LONG // 6
    for model in models:
        link.sync_lora(model, "policy")
    assert served(server, "policy") == logprobs(models[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"r": 16}, "max-lora-rank"), ({"targets": ["o_proj"]}, "lora-target-modules"), ({}, "On rank .*injected")],
)
def test_an_adapter_that_fails_leaves_the_last_one(server, link, options, cause):
    model = adapted(0, 1)
    sync_base(link, model)
    link.sync_lora(model, "policy")
    with server.fault(f"rank-{RANKS - 1}", "lora"), pytest.raises(qrefit.SyncError, match=cause):
        link.sync_lora(adapted(0, 2, **options), "policy")
    assert served(server, "policy") == logprobs(model)
