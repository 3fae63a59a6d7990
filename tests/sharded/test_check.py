"""`link.check` from the ranks of a sharded trainer."""

import contextlib
import warnings

import pytest
import torch

import qrefit
from tests import wrong_models
from tests.sharded import trainers

RECIPE = qrefit.Recipe(linear="mxfp8", moe="nvfp4")


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("no room for logits")


def _checks(rank, layout, warns):
    model = trainers.LAYOUTS[layout](1)
    with trainers.connect(trainers.reused_engine(RECIPE) if rank == 1 else None) as link:
        link.sync(model)
        with warnings.catch_warnings(record=True) as caught:
            report = link.check(model)
        assert any("sees only larger faults" in str(each.message) for each in caught) == warns
        assert all(hasattr(each, "device_mesh") for each in model.parameters())

        with pytest.raises(qrefit.QrefitError, match="On rank 3: input_ids has tokens outside"):
            link.check(model, [[999 if rank == 3 else 1]])
        fault = model.register_forward_hook(_run_out_of_memory) if rank == 2 else contextlib.nullcontext()
        with fault, pytest.raises(torch.OutOfMemoryError if rank == 2 else qrefit.QrefitError, match="no room"):
            link.check(model)
        link.sync(model)
        with torch.no_grad():
            wrong_models.another_activation(model)
        with pytest.raises(qrefit.QrefitError, match=r"of rank 1 does not .* softer activation function"):
            link.check(model)
    with qrefit.connect(trainers.reused_engine(RECIPE)) as alone, pytest.raises(qrefit.QrefitError, match="group"):
        alone.check(model)
    return report.k3


@pytest.mark.parametrize(("layout", "warns"), [("float32 masters", False), ("fsdp with tensor parallelism", True)])
def test_all_ranks_get_one_verdict(pool, layout, warns):
    (k3,) = set(pool.run(_checks, layout, warns))
    assert 0 < k3 < 0.05
