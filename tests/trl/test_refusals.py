"""What the trainers cannot honour is an error that names it."""

import importlib.metadata
import re
from types import SimpleNamespace

import pytest
import transformers
import trl
from accelerate import DistributedType

import qrefit
from qrefit.integrations.trl import AsyncGRPOTrainer, GRPOTrainer, _release, _settings
from qrefit.integrations.trl._server import Server
from tests.trl import jobs

# The first of each is the one to be named.
REFUSED = [
    {"use_vllm": True},
    {"vllm_mode": "server"},
    {"vllm_enable_sleep_mode": True},
    {"vllm_tensor_parallel_size": 2},
    {"vllm_structured_outputs_regex": "a+"},
    {"use_transformers_continuous_batching": True},
    {"cache_implementation": "static"},
    {"generation_kwargs": {"suppress_tokens": [5]}},
    {"temperature": 0.0},
    {"max_completion_length": None},
    {"top_p": 0.9},
    {"min_p": 0.1},
    {"repetition_penalty": 1.1},
    {"loss_type": "vespo"},
]


@pytest.mark.parametrize("settings", REFUSED, ids=lambda each: next(iter(each)))
def test_a_setting_is_refused_before_the_model_is_loaded(server, tmp_path, settings):
    with pytest.raises(qrefit.RecipeError, match=f"^[^\n]*\n- `{next(iter(settings))}[^\n]*$"):
        GRPOTrainer(str(tmp_path), jobs.even_tokens, jobs.config(tmp_path, **settings), engine=server.url)


def test_one_error_names_all_of_them(server, tmp_path):
    args = jobs.config(tmp_path, top_p=0.9, vllm_max_model_length=64)
    with pytest.raises(qrefit.RecipeError) as raised:
        GRPOTrainer(
            str(tmp_path), args=args, quantization_config=transformers.FineGrainedFP8Config(), engine=server.url
        )
    assert re.findall(r"\n- `(\w+)`", str(raised.value)) == ["vllm_max_model_length", "quantization_config", "top_p"]


def test_the_asynchronous_trainer_refuses_its_own(folder, tmp_path):
    class Custom(AsyncGRPOTrainer):
        loop_cls = trl.AsyncGRPOTrainer.loop_cls

    args = jobs.config(tmp_path, trl.AsyncGRPOConfig, vllm_server_base_url="elsewhere", vllm_server_timeout=5)
    engine = qrefit.EmbeddedEngine(folder, qrefit.Recipe())
    with pytest.raises(qrefit.RecipeError) as raised:
        Custom(str(folder), args=args, engine=engine, link_options={"in_flight": "abort"})
    assert re.findall(r"\n- `(\w+)", str(raised.value)) == ["vllm_server_base_url", "engine", "in_flight", "loop_cls"]


@pytest.mark.parametrize(
    ("kind", "tp_size", "name"), [("DEEPSPEED", 1, "deepspeed"), ("FSDP", 1, "fsdp"), ("MULTI_GPU", 2, "tp_size")]
)
def test_parallelism_that_a_sync_does_not_read(kind, tp_size, name):
    """Accelerate offers none of these on a CPU."""
    parallelism = SimpleNamespace(tp_size=tp_size)
    accelerator = SimpleNamespace(
        distributed_type=DistributedType(kind), is_fsdp2=False, parallelism_config=parallelism
    )
    with pytest.raises(qrefit.RecipeError, match=f"\n- `{name}`"):
        _settings.refuse(_settings.parallelism_problems(accelerator))


def test_a_list_of_servers_and_a_group_of_ones_own(folder, server, tmp_path):
    with pytest.raises(qrefit.RecipeError, match=r"`engine` is a list.*router"):
        jobs.trainer(folder, [server.url], jobs.config(tmp_path))
    with pytest.raises(qrefit.RecipeError, match="`link_options` has a `group`"):
        jobs.trainer(folder, server.url, jobs.config(tmp_path), link_options={"group": None})


def test_a_server_that_would_repeat_one_completion(folder, server, tmp_path, monkeypatch):
    """Seeded sampling needs a GPU, so this server only claims that setting."""

    def connect(*arguments, **options):
        link = qrefit.connect(*arguments, **options)
        assert link._replicas[0].hello["deterministic"] is False
        link._replicas[0].hello["deterministic"] = True
        return link

    monkeypatch.setattr("qrefit.integrations.trl._policy.connect", connect)
    with pytest.raises(qrefit.RecipeError, match="the same seed"):
        jobs.trainer(folder, server.url, jobs.config(tmp_path)).train()


def test_images(folder, server, tmp_path):
    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path))
    with pytest.raises(qrefit.QrefitError, match="`images`"):
        trainer._generate_single_turn([[5, 6], [7]], [None, [object()]], 1)


def test_the_servers_own_refusal_is_passed_on(folder, server, tmp_path):
    trainer = jobs.trainer(folder, server.url, jobs.config(tmp_path, max_completion_length=600))
    with pytest.raises(qrefit.QrefitError, match=r"status 400.*context length"):
        trainer.train()


def test_a_server_that_reports_no_supports(server, tmp_path):
    """Older releases ignore that part of a request, and so reply as this one does when it is not asked."""
    sampling = _settings.grpo_sampling(jobs.config(tmp_path, top_k=3), [2])
    with pytest.raises(qrefit.QrefitError, match=r"`top_k`.*SGLang 1\.0\.1"):
        Server(server.url, None).completion(server.generate().json(), sampling)


def test_other_releases_of_trl(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.20.3")
    with pytest.raises(ImportError, match=r"TRL 1\.20\.3 is older.*pip install"):
        _release.require_trl()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.22.0")
    with pytest.warns(UserWarning, match=r"not been tested with TRL 1\.22"):
        _release.require_trl()
