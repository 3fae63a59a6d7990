import json
import random
import re

import pytest

from qrefit import Recipe, RecipeError
from qrefit._recipe import Patterns


def test_spellings_of_one_recipe_are_equal():
    recipe = Recipe(" MXFP8", "None", "lm_head", scale_rule="Round-Up", frozen=["visual", "visual"])
    assert recipe == Recipe("mxfp8", None, ["lm_head"], scale_rule="round_up", frozen=("visual",))
    assert len({recipe, Recipe._from_dict(json.loads(json.dumps(recipe._to_dict())))}) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"linear": "int3"}, "`linear` is 'int3'.*fp8, mxfp8, mxfp4, nvfp4"),
        ({"moe": True}, "`moe` is True"),
        ({"ignore": ["re:(open"]}, "no regular expression"),
        ({"ignore": ["re:((a{999}){999}){999}"]}, "far longer than any name"),
        ({"ignore": ["re:" + "(" * 30 + "a" + ")+" * 30]}, "far longer than any name"),
        ({"ignore": ["a", 3]}, "Entry 2 of `ignore` is a int"),
        ({"ignore": [" "]}, "is empty"),
        ({"frozen": ["re:"]}, "is empty"),
        ({"frozen": {"a": 1}}, "Write a list"),
        ({"ignore": ["a" * 5000]}, "over 4096 characters"),
        ({"activations": "false"}, "true or false"),
        ({"activations": {"moe": False}}, "one each for `linear` and `moe`"),
        ({"activations": {"linear": 1, "moe": False}}, "`activations.linear` is 1"),
        ({"linear": "fp8", "moe": "nvfp4", "scale_rule": "even"}, "fp8 has amax, round_up"),
        ({"scale_rule": "floor"}, "it has no format"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(RecipeError, match=message):
        Recipe(**arguments)


def test_activations_may_differ_between_dense_layers_and_experts():
    mixed = Recipe("fp8", "fp8", activations={"moe": False, "linear": "Float_Scales"})
    assert mixed.activations == {"linear": "float_scales", "moe": False}
    assert len({mixed, Recipe._from_dict(json.loads(json.dumps(mixed._to_dict())))}) == 1
    assert Recipe(activations={"linear": False, "moe": False}) == Recipe(activations=False)


def test_the_scale_rule_goes_to_the_formats_that_have_it():
    recipe = Recipe("fp8", "mxfp4", scale_rule="floor")
    assert (recipe._rule("fp8"), recipe._rule("mxfp4")) == ("amax", "floor")


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("gate_proj", True),
        ("layers.1", True),
        ("mlp.gate_proj.weight", True),
        ("model.layers.1.", True),
        ("mlp.gate", False),
        ("layers.mlp", False),
        ("ayers.1", False),
        ("*gate_proj", True),
        ("layers.*.mlp", True),
        ("layers.[0-3]", True),
        ("*mlp.gate", False),
        ("layers.1?", False),
        (r"re:.*gate_proj$", True),
        (r"re:.*gate_proj\.weight$", True),
        (r"re:model\.layers", True),
        (r"re:layers", False),
        (r"re:.*mlp\.gate$", False),
    ],
)
def test_patterns(pattern, matches):
    patterns = Patterns([pattern])
    assert patterns.find("model.layers.1.mlp.gate_proj.weight") == (pattern if matches else None)
    assert patterns.unused == ([] if matches else [pattern])


def test_a_pattern_counts_as_used_though_another_matched_first():
    patterns = Patterns(["mlp", "*_proj", "re:.*up", "absent"])
    patterns.find("mlp.up_proj.weight")
    assert patterns.unused == ["absent"]


@pytest.mark.parametrize(("pattern", "names"), [(r"re:(.|\w|\S)*\d{9}", 1), (r"re:(.|\w|\S){0,13}\d{9}", 10_000)])
def test_a_pattern_that_backtracks_is_named(monkeypatch, pattern, names):
    monkeypatch.setattr("qrefit._recipe.expressions.SPARE_SECONDS", 0.1)
    patterns = Patterns(["re:.*gate$", pattern])
    with pytest.raises(RecipeError, match=f"{re.escape(repr(pattern))} backtracks"):
        for _ in range(names):
            patterns.find("model.layers.10.self_attn.q_proj.weight")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_expressions_mean_what_they_mean_in_re():
    pieces = r"a b . \. \d 1 * + ? ( ) (?: (?! | $ ^ [ ] [^ - { } {i} {e<=1} {2} {1,} {,2} {} [:digit:] [[:alpha:]] \{"
    generator, names = random.Random(0), ["a", "ab", "aab.1", "b.1.a", "1", "a{i}", "a]", "[]", "{}", "d]"]
    for _ in range(3000):
        text = "".join(generator.choices(pieces.split(), k=generator.randint(2, 5)))
        try:
            expected = [bool(re.match(text, name)) for name in names]
        except re.error:
            continue
        assert [bool(Patterns([f"re:{text}"]).find(name)) for name in names] == expected, text
