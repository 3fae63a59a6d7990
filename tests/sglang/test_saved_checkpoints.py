"""Stock SGLang, with no flag and no plugin, loads what `save` writes in its dialect."""

import pytest
import torch

import qrefit
from tests.sglang import in_process, tiny_models


def first_layer(folder):
    model = in_process.load_runner({"model_path": str(folder)}, (9, 0)).model
    found = {
        name.rpartition("layers.0.")[2]: weight for name, weight in model.named_parameters() if "layers.0." in name
    }
    return {name: (str(weight.dtype), weight.float().tolist()) for name, weight in found.items() if "conv" not in name}


# Granite's experts are renamed on saving. In the other two SGLang's module names are not the checkpoint's.
@pytest.mark.parametrize("family", ["granite_moe", "mixtral", "qwen3_5_moe"])
def test_experts_arrive_quantized_and_dense_layers_do_not(family, run, tmp_path):
    model = tiny_models.build(getattr(tiny_models, family), 0)
    qrefit.save(model, qrefit.Recipe(moe="fp8"), tmp_path / "saved", dialect="sglang")
    loaded = run(first_layer, tmp_path / "saved")

    quantized = {name.rpartition(".")[2]: values for name, (dtype, values) in loaded.items() if "float8" in dtype}
    assert quantized.keys() == {"w13_weight", "w2_weight"}
    gate_up = next(
        t for name, t in model.state_dict().items() if name.endswith(("gate_up_proj", "input_linear.weight"))
    )
    assert torch.equal(torch.tensor(quantized["w13_weight"]), qrefit.quantize(gate_up, "fp8").data.float())
