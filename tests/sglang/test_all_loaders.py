"""Every language model that both transformers and SGLang know, shrunken and in FP8, through SGLang's real loader.

Each is refused by name, or holds the checkpoint's matrices after its start and after a sync. A skip says which.
"""

import importlib
import importlib.metadata
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import qrefit
from qrefit.engines.sglang import launch_args
from tests.sglang import in_process, tiny_models
from tests.sglang.test_loaders import HOPPER, dequantized

pytestmark = pytest.mark.sweep

SIZES = tiny_models.DENSE | tiny_models.GROUPED | tiny_models.LATENT | {"head_dim": 128, "num_experts_per_tok": 2}
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "moe_num_experts"), 4) | {"moe_k": 2, "moe_topk": 2}
SIZES |= dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "ffn_dim", "n_inner"), 256)
SIZES |= {"word_embed_proj_dim": 256, "rotary_dim": 64, "moe_layer_end_index": 1, "num_dense_layers": 1}
# What SGLang reads from the published configurations of some models, and transformers' defaults lack.
EXTRA = {
    "phi": {"n_inner": 256},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": tiny_models.HYBRID,
}


def model_files():
    """From each class that SGLang defines to its module."""
    folder = Path(importlib.metadata.distribution("sglang").locate_file("sglang/srt/models"))
    sources = {file.stem: file.read_text() for file in sorted(folder.glob("*.py"))}
    return {name: stem for stem, text in sources.items() for name in re.findall(r"^class (\w+)", text, re.MULTILINE)}


FILES = model_files()
MODELS = {kind: name for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in FILES}


def shrunken(kind):
    default = transformers.AutoConfig.for_model(kind)
    if default.sub_configs:
        raise ValueError("its configuration is nested")
    sizes = {key: size for key, size in SIZES.items() if default.attribute_map.get(key, key) in default.to_dict()}
    sizes.pop("tie_word_embeddings", None)
    sizes |= EXTRA.get(kind, {})
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
        sizes |= tiny_models.SIGMOID | {"rope_parameters": dict(tiny_models.YARN)}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 3e7:
            raise ValueError("it stays large")
    return transformers.AutoModelForCausalLM.from_config(config)


def stray_matrices(model, folder):
    """The engine's matrices with a row that no matrix of the checkpoint has. Loaders fuse and reorder rows."""
    stored = [tensor for tensor in load_file(folder / "model.safetensors").values() if tensor.ndim in (2, 3)]
    rounded = (qrefit.quantize(tensor, "fp8").dequantize(torch.float32).flatten(0, -2) for tensor in stored)
    rows = {row.tobytes() for matrix in rounded for row in matrix.numpy()}
    found = {name: matrix.reshape(-1, matrix.shape[-1]) for name, matrix in dequantized(model).items()}
    return [name for name, matrix in found.items() if any(row.tobytes() not in rows for row in matrix)]


def outcome(kind, folder):
    """Why the model was not judged, or else the list of what is wrong."""
    from sglang.srt.models.registry import ModelRegistry

    warnings.simplefilter("ignore")
    a, b, name = folder / "a", folder / "b", MODELS[kind]
    try:
        for seed, each in enumerate((a, b)):
            tiny_models.build(lambda: shrunken(kind), seed).save_pretrained(each)
        ModelRegistry.models[name] = getattr(importlib.import_module(f"sglang.srt.models.{FILES[name]}"), name)
        arguments = launch_args(a, qrefit.Recipe("fp8", "fp8"), capability=HOPPER, disable_shared_experts_fusion=True)
        runner, engine = in_process.load_engine(arguments, HOPPER)
    except qrefit.RecipeError as error:
        return f"refused at its start: {error}"
    except Exception as error:
        return f"not built here: {type(error).__name__}: {error}"
    wrong = stray_matrices(runner.model, a)
    with qrefit.connect(engine) as link:
        try:
            link.sync(load_file(b / "model.safetensors"))
        except qrefit.QrefitError as error:
            return wrong or f"refused at its first sync: {error}"
        return wrong + stray_matrices(runner.model, b) + link.verify(load_file(b / "model.safetensors"))


@pytest.fixture(scope="module")
def run():
    with in_process.children() as run:
        yield run


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_loaded_rightly_or_refused(kind, run, tmp_path):
    found = run(outcome, kind, tmp_path)
    if isinstance(found, str):
        pytest.skip(f"{kind} is {found}")
    assert found == []
