import pytest

import qrefit
from tests import refit


@pytest.fixture(scope="module")
def engine():
    return refit.engine()


@pytest.mark.parametrize(
    ("recipe", "difference"),
    [
        (qrefit.Recipe(linear="fp8", moe="mxfp4"), "format mxfp4 here, nvfp4 there"),
        (qrefit.Recipe(linear="fp8", moe="nvfp4", ignore=["o_proj"]), "o_proj"),
        (qrefit.Recipe(linear="fp8", moe="nvfp4", scale_rule="round_up"), "rule round_up here"),
        (qrefit.Recipe(linear="fp8", moe="nvfp4", frozen=["lm_head"]), "frozen True here"),
    ],
)
def test_two_recipes_are_refused(engine, recipe, difference):
    with pytest.raises(qrefit.RecipeError, match=difference):
        qrefit.connect(engine, recipe)


def test_another_spelling_of_the_recipe_agrees(engine):
    with qrefit.connect(engine, qrefit.Recipe(linear="FP8", moe="NVFP4", ignore=["lm_head"])) as link:
        assert link.recipe == refit.RECIPE


@pytest.mark.parametrize(
    "setting",
    [
        {"on_failure": "ignore"},
        {"in_flight": None},
        {"bucket_bytes": 0},
        {"bucket_bytes": 1.5},
        {"lease_seconds": float("nan")},
        {"drain_seconds": 0},
        {"drain_seconds": "60"},
        {"rollback_on": "disk"},
        {"transport": "post"},
        {"recipe": "recipe.yaml"},
    ],
)
def test_a_bad_setting_is_named(engine, setting):
    with pytest.raises(qrefit.RecipeError, match=next(iter(setting))):
        qrefit.connect(engine, **setting)


@pytest.mark.parametrize("target", [None, 3, [], "localhost:30000", "ftp://127.0.0.1", "http://127.0.0.1:x"])
def test_what_is_no_engine_is_refused(target):
    with pytest.raises(qrefit.QrefitError, match="engine"):
        qrefit.connect(target)


def test_versions_and_the_report():
    engine, weights = refit.engine(), refit.weights(1)
    with qrefit.connect(engine) as link:
        assert [link.sync(weights, version=version).version for version in (None, 40, None)] == [1, 40, 41]
        with pytest.raises(qrefit.SyncError, match="whole number"):
            link.sync(weights, version="42")
        report = link.sync(weights)
    assert engine.version == 42
    assert 0 < report.pause_seconds < report.seconds
    assert sum(report.phases[phase] for phase in ("quantize", "wait", "commit")) == pytest.approx(report.seconds)
    assert 0 < report.bytes_sent < sum(tensor.nbytes for tensor in weights.values())
    with pytest.raises(qrefit.SyncError, match="closed"):
        link.sync(weights)
