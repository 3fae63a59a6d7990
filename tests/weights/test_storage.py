"""Tensors whose values do not lie at their address: those values arrive, or an error names the tensor."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import qrefit
from qrefit import QrefitError, Recipe
from tests import refit
from tests.tiny_models import tiny_config, tiny_model
from tests.trainers import assert_same

DENSE = "model.layers.1.self_attn.o_proj.weight"


class Doubled(torch.Tensor):
    """A wrapper that computes with twice what it holds."""

    @staticmethod
    def __new__(cls, half):
        return torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=half.dtype)

    def __init__(self, half):
        self.held = half

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].held)
        return func(*tree_map_only(cls, lambda each: each.held * 2, args), **(kwargs or {}))


class Opaque(Doubled):
    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(args[0].held) if func is torch.ops.aten.detach.default else NotImplemented


class Tagged(torch.Tensor):
    pass


def shrunk(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


def inside_a_buffer(tensor):
    return torch.cat([tensor, tensor])[len(tensor) :]


READABLE = {
    "negated": lambda t: torch._neg_view(-t),
    "conjugated": lambda t: torch.complex(t.float(), -t.float()).conj().imag,
    "wrapper": lambda t: Doubled(t / 2),
    "subclass": lambda t: t.as_subclass(Tagged),
    "view": inside_a_buffer,
}
UNREADABLE = {
    "freed": lambda t: shrunk(t.clone(), 0),
    "shrunk": lambda t: shrunk(t.clone(), t.nbytes - 2),
    "shrunk view": lambda t: shrunk(inside_a_buffer(t), t.nbytes),
    "shrunk strided view": lambda t: shrunk(t.repeat_interleave(2, -1)[..., ::2], t.nbytes),
    "freed float64": lambda t: shrunk(t.double(), 0),
    "freed in a wrapper": lambda t: Doubled(shrunk(t.clone(), 0)),
    "opaque": Opaque,
    "meta": lambda t: t.to("meta"),
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "sparse": lambda t: t.to_sparse(),
    "nested": lambda t: torch.nested.nested_tensor(list(t)),
    "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
    "functional": torch._to_functional_tensor,
}
NAMES = (refit.EXPERT, DENSE, "model.norm.weight")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


@pytest.fixture(scope="module")
def weights():
    return refit.weights(1)


@pytest.fixture(scope="module")
def engine():
    return refit.engine()


@pytest.fixture
def link(engine):
    with qrefit.connect(engine, bucket_bytes=1 << 17, on_failure="block") as link:
        link.sync(refit.weights(0))
        yield link


def exported(weights, **options):
    pairs = qrefit.export(weights, refit.RECIPE, **options)
    return {name: tensor.reshape(-1).view(torch.uint8) for name, tensor in pairs}


@pytest.mark.parametrize("kind", READABLE)
def test_the_values_that_a_tensor_computes_with_arrive(engine, link, weights, kind):
    odd = weights | {name: READABLE[kind](weights[name]) for name in NAMES}
    link.sync(odd)
    assert refit.serves(engine, 1) and link.verify(iter(odd.items())) == []
    assert_same(exported(odd), exported(weights | {name: weights[name].to(odd[name].dtype) for name in NAMES}))
    plain = weights[DENSE].to(odd[DENSE].dtype)
    assert torch.equal(qrefit.fake_quantize(odd[DENSE], "nvfp4"), qrefit.fake_quantize(plain, "nvfp4"))
    assert torch.equal(qrefit.quantize(odd[DENSE], "fp8").dequantize(), qrefit.quantize(plain, "fp8").dequantize())


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_without_values_is_named_before_the_engine_is_touched(engine, link, weights, kind):
    for name in (refit.EXPERT, DENSE):
        odd = weights | {name: UNREADABLE[kind](weights[name])}
        for call in (link.sync, link.sync_async, link.verify):
            with pytest.raises(QrefitError, match=f"{name} .*Nothing changed"):
                call(odd)
        with pytest.raises(QrefitError, match=name):
            link.verify(iter(odd.items()))
        with pytest.raises(QrefitError, match=name):
            exported(odd)
    assert refit.serves(engine, 0)
    for function in (qrefit.quantize, qrefit.fake_quantize) if kind != "meta" else ():
        with pytest.raises(QrefitError, match=r"^weight "):
            function(odd[DENSE], "nvfp4")


def test_a_model_after_torchao_s_float8_conversion_gives_its_masters(engine, link, tmp_path):
    float8 = pytest.importorskip("torchao.float8")
    model = tiny_model("qwen3_moe", 1)
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    link.sync(model)
    assert refit.serves(engine, 1) and link.verify(model.state_dict()) == []
    for name, each in (("converted", model), ("plain", tiny_model("qwen3_moe", 1))):
        qrefit.save(each, Recipe("fp8", "fp8"), tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("converted", "plain")}) == 1


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["o_proj"]))


def with_weight_norm(model):
    nn.utils.parametrizations.weight_norm(model.model.layers[1].self_attn.o_proj)
    return model


@pytest.mark.parametrize(
    ("adapt", "place"),
    [
        (lambda model: model, "layers.1.mlp.experts.gate_up_proj"),
        (lambda model: model, "embed_tokens"),
        (with_lora, "layers.1.self_attn.o_proj"),
        (with_weight_norm, "layers.1.self_attn.o_proj"),
    ],
)
def test_an_offloaded_part_of_a_model_is_named_and_nothing_is_saved(adapt, place, tmp_path):
    model = adapt(tiny_model("qwen3_moe", tie_word_embeddings=True))
    shrunk(next(weight for name, weight in model.named_parameters() if place in name), 0)
    with pytest.raises(QrefitError, match=f"{place}.* has no memory"):
        qrefit.save(model, Recipe("fp8", "fp8"), tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stacked", [False, True])
def test_weights_that_are_freed_in_the_middle_of_an_export_are_named(monkeypatch, stacked):
    monkeypatch.setattr("qrefit._export.tensors.BUCKET_BYTES", 1 << 17)
    weights = tiny_model("qwen3_moe").state_dict() if stacked else refit.weights(0)
    pairs = qrefit.export(weights, refit.RECIPE, config=tiny_config("qwen3_moe"))
    next(pairs)
    for name, tensor in weights.items():
        if "layers.1.mlp.experts" in name:
            shrunk(tensor, 0)
    with pytest.raises(QrefitError, match=r"layers\.1\.mlp\.experts.* has no memory"):
        list(pairs)


def test_qat_names_an_offloaded_weight():
    model = tiny_model("qwen3_moe")
    qrefit.enable_qat(model, Recipe("nvfp4", "fp8"))
    shrunk(model.get_parameter(DENSE), 0)
    with pytest.raises(QrefitError, match=f"{DENSE} has no memory"):
        model(torch.tensor(refit.TOKENS))


def test_calibration_and_dequantizing_name_freed_storage():
    quantized, model = qrefit.quantize(torch.ones(32, 32), "nvfp4"), tiny_model("llama")
    shrunk(quantized.scale, 0)
    with pytest.raises(qrefit.QrefitError, match="`scale` has no memory"):
        quantized.dequantize()
    shrunk(model.model.norm.weight, 0)
    with pytest.raises(qrefit.QrefitError, match=r"model\.norm\.weight has no memory"):
        qrefit.calibrate(model, qrefit.Recipe("nvfp4"), [torch.arange(8)[None]])
