import json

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
        ({"linear": "int4"}, "`linear` is 'int4'.*fp8, mxfp8, mxfp4, nvfp4"),
        ({"moe": True}, "`moe` is True"),
        ({"ignore": ["re:(open"]}, "no regular expression"),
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
