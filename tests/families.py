"""Plan, QAT, sync and export on transformers' families, shrunken: python -m tests.families [FAMILY ...]

Without a name it takes every causal and image-text family that has experts, and the common dense ones. It prints a
line for each and then a table, and fails if one crashes or is wrong.
"""

import contextlib
import copy
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

import qrefit
from qrefit._manifest import Manifest
from qrefit._weights import Checkpoint
from tests.trainers import logprobs, tokens

RECIPE = qrefit.Recipe("mxfp8", "mxfp4")
CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
DENSE = "llama mistral qwen2 qwen3 qwen3_5 qwen2_5_vl qwen3_vl gemma2 gemma3 phi3 olmo2 olmo3 granite glm4 smollm3"
_SIZES = {
    128: "hidden_size d_model embed_dim out_hidden_size mm_hidden_size vision_output_dim projector_input_dim "
    "projector_output_dim adapter_in_dim adapter_out_dim adapter_input_size",
    96: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size expert_intermediate_size "
    "moe_shared_expert_intermediate_size share_expert_dim",
    64: "q_lora_rank kv_lora_rank o_lora_rank",
    32: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim kv_channels "
    "global_head_dim",
    4: "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads linear_num_key_heads "
    "linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts num_hidden_layers n_layers",
    2: "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts num_experts_per_token depth o_groups",
    1: "n_group topk_group num_expert_group first_k_dense_replace",
    256: "vocab_size",
    0: "pad_token_id num_nextn_predict_layers",
}
# What some families need besides, wherever their configurations have these keys.
_ROPE = {"mrope_section": [4, 6, 6]}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_UNIFORM = {"per_layer_config": None, "layer_types": ["indexed_attention"] * 4, "pyramid_num_routed": [4] * 4}
EXTRA = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 64, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen3_omni_moe_thinker": {"encoder_attention_heads": 4, "encoder_layers": 1},
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
    "doge": {"is_moe": True},
    "deepseek_ocr2": {
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "downsample_channels": [64, 128],
        "mlp_dim": 96,
        "num_experts_per_tok": 2,
    },
    "ernie4_5_vl_moe": {"rope_parameters": {"mrope_section": [6, 6, 4]}, "moe_intermediate_size": [96, 64]},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": None, "index_num_heads": 1},
    "mistral_large4": {"kv_source_layers": [0, 1, 2, 3]},
    "muse_spark": {
        "moe_hidden_size": 128,
        "projector_hidden_size": 128,
        "hidden_sizes": [32] * 4,
        "num_experts_per_tok": 4,
    },
    **dict.fromkeys(("dots3_note", "dots3_note_text"), _UNIFORM),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    **{kind: {"text_hidden_size": 128, "unpadded_vocab_size": 256} for kind in CLASSES if kind.startswith("inkling")},
    **{kind: {"rope_parameters": _ROPE | {"partial_rotary_factor": 1.0}} for kind in ("qwen2_5_vl", "glm4v_moe")},
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def has_experts(settings):
    if not isinstance(settings, dict):
        return False
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(settings.get(key) for key in counts) or any(map(has_experts, settings.values()))


def _shrink(settings, keep, extra):
    """Lists with a value for each layer are cut to their last ones, which have experts."""
    depth = settings.get("num_hidden_layers")
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key != "id2label" and extra.get(key, {}) is not None:
            value = _shrink(value, keep, extra) | extra.get(key, {})
        elif key in extra:
            value = extra[key]
        elif key in SIZES and type(value) is int and key not in keep:
            value = SIZES[key]
        elif isinstance(value, list) and depth and len(value) == depth:
            value = [*value[:1], *value[-3:]]
        small[key] = value
    if "qk_rope_head_dim" in small:
        small.pop("qk_head_dim", None)
    return small


def _settings(kind):
    return transformers.AutoConfig.for_model(kind).to_dict()


def build(kind, seed, keep=()):
    config = transformers.CONFIG_MAPPING[kind].from_dict(_shrink(_settings(kind), keep, EXTRA.get(kind, {})))
    model_class = getattr(transformers, CLASSES[kind])
    with torch.device("meta"):
        if model_class._from_config(copy.deepcopy(config)).num_parameters() > 4e7:
            raise ValueError("it stays large")
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and (parameter.ndim > 1 or name.endswith("bias")):
            parameter.data.normal_(std=0.05)
    return model


@torch.no_grad()
def _reloaded(kind, folder, keep):
    for seed in (0, 1):
        (built := build(kind, seed, keep)).save_pretrained(folder / str(seed))
    model, report = type(built).from_pretrained(folder / "1", dtype=torch.bfloat16, output_loading_info=True)
    if any(report.values()) or not logprobs(model, tokens()).isfinite().all():
        raise ValueError("it does not reload")
    return model


def reloaded(kind, folder):
    """Saves two models, and loads the second. Some families' heads have to stay as wide as they were."""
    with contextlib.suppress(Exception):
        return _reloaded(kind, folder, ())
    return _reloaded(kind, folder, ("head_dim", "qk_rope_head_dim", "global_head_dim"))


@torch.no_grad()
def exercise(model, folder, recipe=RECIPE):
    """`folder` holds another model of the family under `0`, and this one under `1`."""
    entries = Manifest.resolve(folder / "0", recipe).entries
    tables = model.config.model_type == "doge"  # Its experts are rows of embeddings, and no matrices.
    expected = recipe.moe and has_experts(model.config.to_dict()) and not tables
    if expected and not any(e.format and e.role == "expert" for e in entries):
        raise qrefit.RecipeError("The plan finds no routed experts to quantize.")
    wide = logprobs(model, tokens())

    qrefit.save(model, qrefit.Recipe(), folder / "plain")
    assert torch.equal(logprobs(type(model).from_pretrained(folder / "plain", dtype=torch.bfloat16), tokens()), wide), (
        "saved otherwise"
    )
    qrefit.save(folder / "1", recipe, folder / "saved")
    ours, theirs = (
        dict(qrefit.export(model, recipe, config=folder / "1")),
        load_file(folder / "saved/model.safetensors"),
    )
    assert ours.keys() == theirs.keys(), f"only one export has {sorted(ours.keys() ^ theirs.keys())}"
    assert all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours), "exports differ"

    engine = qrefit.EmbeddedEngine(folder / "0", recipe, device="cpu")
    stale = engine.logprobs(tokens())
    with qrefit.connect(engine) as link:
        qrefit.enable_qat(model, link.recipe)
        link.sync(model)
        assert link.verify(Checkpoint(folder / "1")) == [], "the module and its checkpoint give other bytes"
    served, loaded = engine.logprobs(tokens()), qrefit.EmbeddedEngine(folder / "saved", recipe, device="cpu")
    assert torch.equal(served, loaded.logprobs(tokens())), "the export computes otherwise"
    trained, rounding = logprobs(model, tokens()), (served - wide).abs().mean()
    assert 0 < rounding < (stale - wide).abs().mean() / 2, f"the engine is {rounding:.3f} from transformers"
    assert (served - trained).abs().mean() < rounding / 2, "QAT is not near the engine"


def outcome(kind):
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = reloaded(kind, Path(scratch))
        except Exception as error:
            return "not built", repr(error)
        try:
            exercise(model, Path(scratch))
        except qrefit.QrefitError as error:
            return "refused", str(error)
        except AssertionError as error:
            return "WRONG", str(error)
        except Exception:
            return "CRASHED", traceback.format_exc(-2)
    return "passed", ""


def families():
    for kind in sorted(CLASSES):
        with contextlib.suppress(Exception):  # Some configurations have no defaults.
            if kind in DENSE.split() or has_experts(_settings(kind)):
                yield kind


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    for kind in sys.argv[1:] or families():
        result, cause = outcome(kind)
        results.setdefault(result, []).append(kind)
        print(kind, result, " ".join(cause.split())[:400], flush=True)
    for result, kinds in results.items():
        print(f"| {result} | {len(kinds)} | {', '.join(kinds)} |")
    sys.exit("WRONG" in results or "CRASHED" in results)


if __name__ == "__main__":
    main()
