import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qrefit
from qrefit import QrefitError, Recipe, RecipeError
from qrefit._export import shards
from tests.export.test_export import as_bytes
from tests.tiny_models import FAMILIES, tiny_config, tiny_model

FP8 = Recipe("fp8", "fp8")


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "source")
    for name in ("tokenizer.json", "chat_template.jinja", "optimizer.pt"):
        (tmp_path / "source" / name).write_text("{}")
    return tmp_path / "source"


@pytest.mark.parametrize("from_folder", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_an_unquantized_save(family, from_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "source")
    qrefit.save(tmp_path / "source" if from_folder else model, Recipe(), tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("model-*.safetensors"))) > 1
    loaded, report = type(model).from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    assert as_bytes(loaded.state_dict().items()) == as_bytes(model.state_dict().items())


@pytest.mark.parametrize("width", [128, 256, 384], ids=["square-gate-up", "square-down", "oblong"])
def test_experts_that_are_transposed_on_disk_are_read_if_their_shapes_tell(width, tmp_path):
    sizes = tiny_config("qwen3_5_moe").vision_config.to_diff_dict() | {"deepstack_visual_indexes": [0]}
    text = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 1, "num_experts": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text | {"moe_intermediate_size": width}, vision_config=sizes)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).bfloat16()
    model.save_pretrained(tmp_path / "source")
    stored = {name: each.mT.contiguous() if ".experts." in name else each for name, each in model.state_dict().items()}
    save_file(stored, tmp_path / "source" / "model.safetensors")
    if width != 384:  # transformers goes by the shape, so it leaves a square stack as it is.
        with pytest.raises(QrefitError, match="experts are transposed"):
            qrefit.save(tmp_path / "source", FP8, tmp_path / "saved")
        assert not (tmp_path / "saved").exists()
    else:
        loaded = type(model).from_pretrained(tmp_path / "source")
        loaded.save_pretrained(tmp_path / "again")
        for each in (loaded, tmp_path / "again", tmp_path / "source"):
            assert as_bytes(qrefit.export(each, FP8)) == as_bytes(qrefit.export(model, FP8))


@pytest.mark.parametrize(
    ("format", "dialect"), [("fp8", "native"), ("mxfp4", "sglang"), ("nvfp4", "modelopt"), ("nvfp4", None)]
)
def test_a_save_holds_what_export_yields_and_the_tokenizer(source, tmp_path, format, dialect):
    recipe, options = Recipe(format, format), {"dialect": dialect} if dialect else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = as_bytes(qrefit.export(source, recipe, **options))
    for given in (source, model):
        qrefit.save(given, recipe, tmp_path / "saved", **options)
        assert as_bytes(load_file(tmp_path / "saved/model.safetensors").items()) == expected
        assert set(os.listdir(tmp_path / "saved")) - {"hf_quant_config.json"} == set(os.listdir(source)) - {
            "optimizer.pt"
        }
        assert json.loads((tmp_path / "saved/config.json").read_text())["dtype"] == "bfloat16"


def test_stacks_stay_stacks_where_unquantized_and_a_draft_head_is_carried_over(tmp_path):
    model = tiny_model("qwen3_5_moe")
    model.config.save_pretrained(tmp_path / "source")
    draft = {"mtp.fc.weight": torch.randn(8, 32), "mtp.layers.0.mlp.experts.down_proj": torch.randn(2, 32, 32)}
    save_file(model.state_dict() | draft, tmp_path / "source/model.safetensors")
    qrefit.save(tmp_path / "source", Recipe("fp8", "fp8", ["layers.0"]), tmp_path / "saved")

    saved = load_file(tmp_path / "saved/model.safetensors")
    stack = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert all(
        torch.equal(saved[name], tensor) for name, tensor in (draft | {stack: model.state_dict()[stack]}).items()
    )
    assert saved["model.language_model.layers.1.mlp.experts.3.up_proj.weight"].dtype == torch.float8_e4m3fn
    ignored = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["ignored_layers"]
    assert {"mtp.fc", "mtp.layers.0.mlp.experts", "model.language_model.layers.0.mlp.experts"} <= set(ignored)


def test_an_unknown_architecture_is_saved_like_a_known_one(source, tmp_path):
    expected = as_bytes(qrefit.export(source, FP8))
    (source / "config.json").write_text('{"model_type": "tomorrow"}')
    qrefit.save(source, FP8, tmp_path / "saved")
    assert as_bytes(load_file(tmp_path / "saved/model.safetensors").items()) == expected


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("fault", ["nan", "interrupt", "rename"])
def test_a_failed_save_changes_nothing(fault, earlier, tmp_path, monkeypatch):
    model = tiny_model("llama")
    if earlier:
        qrefit.save(model, Recipe("mxfp8"), tmp_path / "saved")
    before, rename = tree(tmp_path), Path.rename

    def interrupt(*_):
        raise KeyboardInterrupt

    def refuse(path, target):
        if path.suffix == ".partial":
            raise PermissionError("refused")
        return rename(path, target)

    if fault == "nan":
        model.lm_head.weight.data[-1, -1] = torch.nan
    elif fault == "interrupt":
        monkeypatch.setattr(os, "fsync", interrupt)
    else:
        monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else QrefitError):
        qrefit.save(model, FP8, tmp_path / "saved")
    assert tree(tmp_path) == before


def test_a_save_replaces_an_earlier_one_whole(tmp_path, monkeypatch):
    model = tiny_model("llama")
    qrefit.save(model, FP8, tmp_path / "fresh")
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 1 << 18)
        qrefit.save(model, Recipe("nvfp4"), tmp_path / "saved", dialect="modelopt")
    qrefit.save(model, FP8, tmp_path / "saved")
    assert tree(tmp_path / "saved") == tree(tmp_path / "fresh")
    assert sorted(os.listdir(tmp_path)) == ["fresh", "saved"]


def test_nothing_of_the_users_is_overwritten(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    qrefit.save(source, Recipe(), tmp_path / "plain")
    qrefit.save(source, FP8, tmp_path / "annotated")
    (tmp_path / "annotated/notes.md").write_text("mine")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    before = tree(tmp_path)
    for model, folder, message in [
        (source, tmp_path / "link", "the model comes from"),
        (tmp_path / "plain", tmp_path / "source/../plain", "the model comes from"),
        (loaded, tmp_path / "plain", "the model comes from"),
        (loaded, source, "which qrefit did not write"),
        (source, tmp_path / "annotated", r"holds notes\.md"),
        (source, source / "config.json", "is a file"),
        (source, "", "Give a path"),
    ]:
        with pytest.raises(QrefitError, match=message):
            qrefit.save(model, FP8, folder)
    assert tree(tmp_path) == before


def test_a_quantized_source_is_refused_with_or_without_its_label(source, tmp_path):
    qrefit.save(source, FP8, tmp_path / "once")
    with pytest.raises(QrefitError, match=r"already quantized \(fp8\)"):
        qrefit.save(tmp_path / "once", FP8, tmp_path / "twice")
    (tmp_path / "once/config.json").write_bytes((source / "config.json").read_bytes())
    with pytest.raises(QrefitError, match="already quantized"):
        qrefit.save(tmp_path / "once", FP8, tmp_path / "twice")
    assert not (tmp_path / "twice").exists()


def test_a_pair_that_the_dialect_cannot_express_writes_nothing(source, tmp_path):
    with pytest.raises(RecipeError, match="cannot express"):
        qrefit.save(source, Recipe("fp8", "nvfp4"), tmp_path / "saved")
    assert os.listdir(tmp_path) == ["source"]


def test_an_adapted_model_is_saved_merged(tmp_path):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), adapter)
    qrefit.save(model, FP8, tmp_path / "saved")
    saved = as_bytes(load_file(tmp_path / "saved/model.safetensors").items())
    assert saved == as_bytes(qrefit.export(model.merge_and_unload(), FP8))
    assert saved != as_bytes(qrefit.export(tiny_model("llama"), FP8))


@pytest.mark.pretrained
def test_a_model_from_the_hub_keeps_its_tokenizer_and_its_answer(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    qrefit.save(model, Recipe("mxfp8"), tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", quantization_config=options)
    with torch.no_grad():
        logits = loaded(**tokenizer("The capital of France is", return_tensors="pt")).logits
    assert tokenizer.chat_template
    assert tokenizer.decode(logits[0, -1].argmax()) == " Paris"


def test_named_chat_templates_are_carried_and_a_users_own_is_not_replaced(source, tmp_path):
    name, saved = "additional_chat_templates/tool_use.jinja", tmp_path / "saved"
    (source / name).parent.mkdir()
    (source / name).write_text("tools")
    for _ in range(2):
        qrefit.save(source, FP8, saved)
        assert (saved / name).read_text() == "tools"
    (saved / name).with_stem("mine").write_text("mine")
    with pytest.raises(QrefitError, match=r"mine\.jinja, which qrefit did not write"):
        qrefit.save(source, FP8, saved)


def test_a_subfolder_that_the_model_came_from_is_not_replaced(source, tmp_path):
    qrefit.save(source, Recipe(), tmp_path / "run" / "actor")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", subfolder="actor")
    before = tree(tmp_path / "run")
    with pytest.warns(UserWarning, match="subfolder"), pytest.raises(QrefitError, match="comes from"):
        qrefit.save(model, FP8, tmp_path / "run" / "actor")
    assert tree(tmp_path / "run") == before


def test_a_stale_index_is_passed_over_and_an_idle_recipe_is_announced(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    with pytest.warns(UserWarning, match="quantizes no layer"):
        qrefit.save(tmp_path / "source", Recipe(moe="mxfp4"), tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == tiny_model("llama").state_dict().keys()
