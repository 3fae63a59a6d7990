"""SGLang keeps the activation scales of a calibrated NVFP4 checkpoint when the trainer has none."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import qrefit
from tests.sglang import in_process, tiny_models
from tests.sglang.test_layouts import CASES, cold_load, differing, engine_arguments, refit, stock

CASE = CASES["nvfp4-cutlass"]


@pytest.mark.parametrize(("dialect", "load_format"), [("compressed-tensors", "auto"), ("modelopt", "dummy")])
def test_a_sync_without_scales_equals_a_cold_load_of_the_calibrated_checkpoint(dialect, load_format, tmp_path):
    tiny_models.build(tiny_models.qwen3_moe, 0).save_pretrained(tmp_path / "bf16")
    for each in {dialect, "modelopt"}:
        qrefit.save(tmp_path / "bf16", CASE.recipe, tmp_path / each, dialect=each)
        tensors = load_file(file := tmp_path / each / "model.safetensors")
        for name, tensor in tensors.items():
            if name.endswith(("input_scale", "input_global_scale")):
                scale = torch.tensor(2.0 ** -(5 + (".2." in name) + 2 * ("down" in name)))
                tensor.copy_(scale if name.endswith("input_scale") else 1 / scale)
        save_file(tensors, file, {"format": "pt"})
    arguments = engine_arguments(tmp_path / dialect, CASE._replace(recipe=None)) | {"load_format": load_format}
    with in_process.children() as run:
        reference = stock(engine_arguments(tmp_path / "bf16", CASE), tmp_path / "modelopt")
        cold = run(cold_load, reference, CASE.capability)
        states, _, (found,) = run(refit, arguments, CASE.capability, [tmp_path / "bf16"])
    assert differing(states[-1], cold) == [] and found == []
