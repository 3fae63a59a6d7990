import pytest
import torch

from qrefit import Recipe, RecipeError, export
from qrefit._manifest import Manifest
from tests.tiny_models import tiny_config

SHORT = "# Caf\xe9\nlinear: fp8\nmoe: mxfp4\nignore:\n  - lm_head\n"
GATES = r'["re:.*linear_attn\\.in_proj_[ab]$"]'
GATE_GLOBS = '["*linear_attn.in_proj_a", "*linear_attn.in_proj_b"]'


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Recipe.load(path)

    return load


def verl(linear="MXFP8", moe="MXFP8", ignore=GATES, mode="mxfp8", patterns=GATE_GLOBS, enable="true"):
    return f"""
data: {{train_files: "${{oc.env:HOME}}/train.parquet"}}
actor_rollout_ref:
  rollout:
    name: sglang
    quantization:
      linear: {linear}
      moe: {moe}
      ignore: {ignore}
  actor:
    megatron:
      qat: {{enable: {enable}, mode: {mode}, ignore_patterns: {patterns}}}
"""


@pytest.mark.parametrize(
    "content",
    [
        SHORT,
        SHORT.encode("utf-8-sig"),
        SHORT.encode("utf-16"),
        SHORT.encode("cp1252"),
        b"# \x81\x8d is in no Western encoding\n" + SHORT.encode("cp1252"),
        "# 日本語のコメント\n".encode("shift_jis") + SHORT.encode("ascii", "ignore"),
        SHORT.replace("\n", "\r\n\r\n"),
        SHORT.replace("linear: fp8", "Linear:\xa0FP8"),
        f"---\n{SHORT}frozen:\n---\n",
        '{\n\t"linear": "fp8",\n\t"moe": "mxfp4",\n\t"ignore": "lm_head"\n}',
        "quantization: {linear: fp8, moe: mxfp4, ignore: [lm_head]}",
        "actor_rollout_ref:\n  base: &b {linear: fp8, moe: fp8}\n"
        "  rollout: {quantization: {<<: *b, moe: mxfp4, ignore: [lm_head]}}",
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == Recipe("fp8", "mxfp4", ["lm_head"])


@pytest.mark.parametrize(("value", "format"), [("fp8", "fp8"), ("null", None)])
def test_a_plain_string_covers_all_layers(load, value, format):
    assert load(f"actor_rollout_ref: {{rollout: {{quantization: {value}}}}}") == Recipe(format, format)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("- fp8", "holds no settings"),
        ("linaer: fp8", "Did you mean `linear`"),
        ("linear: fp8\nlinear: mxfp8", "Line 2 sets `linear` a second time"),
        ("linear: fp8\nLINEAR: mxfp8", "set twice"),
        ("linear: fp8\nignore: [*_proj]", "Line 2 is not valid YAML.*single quotes"),
        ("linear: fp8\n---\nmoe: fp8", "2 YAML documents"),
        ("linear: !!python/name:os.getcwd", "not valid YAML"),
        (b"\x00\x01\x02", "not valid YAML"),
        ("actor_rollout_ref: {rollout: {name: sglang}}", "quantization` is missing"),
        (verl(mode="int3"), "mode` is 'int3'"),
        (verl(enable='"false"'), "true or false"),
        ("ignore: " + "[" * 5000, "deeper than 32"),
        (CHAIN, "deeper than 32"),
        (LAUGHS, "over 100,000 values"),
        ("ignore: &a [*a]", "the value that contains it"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_files_are_refused_with_their_name(load, content, message):
    with pytest.raises(RecipeError, match=rf"recipe\.yaml: .*{message}"):
        load(content)


def test_a_missing_file_is_a_recipe_error(tmp_path):
    with pytest.raises(RecipeError, match="No such file"):
        Recipe.load(tmp_path / "absent.yaml")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("linear", "moe", "mode"),
    [
        ("MXFP8", "MXFP8", "mxfp8"),
        (None, "MXFP4", "mxfp4"),
        (None, "NVFP4", "nvfp4"),
        ("MXFP8", "MXFP4", "mxfp4_mxfp8"),
    ],
)
def test_a_qat_block_that_agrees(load, linear, moe, mode):
    recipe = load(verl(linear or "null", moe, mode=mode))
    assert recipe == Recipe(linear, moe, [r"re:.*linear_attn\.in_proj_[ab]$"])
    entries = Manifest.resolve(tiny_config("qwen3_5_moe"), recipe).entries
    assert {entry.format for entry in entries if entry.role == "expert"} == {moe.lower()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patterns": "[]"}, r"mxfp8 in QAT but full precision in the rollout: \S+in_proj_b, \S+in_proj_a\."),
        ({"moe": "MXFP4", "mode": "mxfp4"}, r"Full precision in QAT but mxfp8 in the rollout: .*self_attn\.q_proj"),
        ({"linear": "null", "moe": "NVFP4", "mode": "mxfp4"}, r"mxfp4 in QAT but nvfp4 in the rollout: .*experts"),
    ],
)
def test_a_qat_block_that_covers_other_layers_is_refused(load, changes, message):
    recipe = Recipe._from_dict(load(verl(**changes))._to_dict())
    with pytest.raises(RecipeError, match=message):
        Manifest.resolve(tiny_config("qwen3_5_moe"), recipe)
    Manifest.resolve(tiny_config("qwen3_5_moe"), load(verl(**changes, enable="false")))


def test_a_bare_stream_is_checked_against_the_qat_block_too(load):
    weights = [("model.layers.0.linear_attn.in_proj_a.weight", torch.ones(4, 32))]
    with pytest.raises(RecipeError, match="in_proj_a"):
        next(export(weights, load(verl(patterns="[]"))))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("linear: !!bool x", "tag"),
        ("actor_rollout_ref: {rollout: {quantization: fp8}, actor: {qat: {enabled: true}}}", "Write `enable`"),
        (
            "actor_rollout_ref: {rollout: {quantization: fp8}, actor: {qat: {enable: true, mode: mxfp8}, "
            "megatron: {qat: {enable: true, mode: fp8}}}}",
            "contradicts",
        ),
    ],
)
def test_slips_that_would_otherwise_pass_or_crash(tmp_path, text, cause):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(RecipeError, match=cause):
        Recipe.load(tmp_path / "recipe.yaml")
