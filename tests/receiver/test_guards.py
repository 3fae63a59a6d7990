"""Engines with one planted fault each are refused as they start. Their harmless look-alikes are not."""

import contextlib
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import qrefit
from qrefit import RecipeError
from qrefit._dialects import get_dialect
from qrefit._manifest import Entry, Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._transaction import LocalEngine
from qrefit.engines._embedded.loader import EmbeddedDialect, Loader
from tests import refit

EXPERTS, SIZE, FP8 = 4, 64, torch.float8_e4m3fn
WIDE = Entry("layers.1.experts.{}.weight", (SIZE, SIZE), torch.bfloat16, EXPERTS, "expert", "layers.1")
MXFP8 = replace(WIDE, format="mxfp8", rule="round_up")
FIRST = replace(MXFP8, name="layers.0.experts.{}.weight", layer="layers.0")


def parameter(dtype, cols=SIZE, experts=EXPERTS):
    return nn.Parameter(torch.zeros(experts, SIZE, cols, dtype=dtype), requires_grad=False)


class Right(nn.Module):
    entry = MXFP8

    def __init__(self):
        super().__init__()
        self.weight, self.weight_scale_inv = parameter(FP8), parameter(torch.uint8, SIZE // 32)

    def load(self, expert, leaf, tensor):
        if hasattr(self, leaf):
            target = getattr(self, leaf).data[expert]
            target.copy_(tensor[:, : target.shape[1]])

    def process(self):
        pass


class HoldsTheLastExpert(Right):
    def load(self, expert, leaf, tensor):
        if expert == EXPERTS - 1:
            super().load(expert, leaf, tensor)


class HasAModuleForEachExpert(Right):
    def __init__(self):
        nn.Module.__init__(self)
        self.each = nn.ModuleList(nn.Module() for _ in range(EXPERTS))
        for one in self.each:
            one.weight, one.weight_scale_inv = parameter(FP8, experts=1), parameter(torch.uint8, SIZE // 32, experts=1)

    def load(self, expert, leaf, tensor):
        getattr(self.each[expert], leaf).data[0].copy_(tensor)


class ExpandsAfterLoading(Right):
    def process(self):
        self.weight = nn.Parameter(expanded(self.weight, self.weight_scale_inv), requires_grad=False)
        del self.weight_scale_inv


class ExpandsWhileLoading(Right):
    def __init__(self):
        nn.Module.__init__(self)
        self.weight = parameter(torch.bfloat16)

    def load(self, expert, leaf, tensor):
        if leaf == "weight":
            self.codes = tensor
        elif hasattr(self, "codes"):
            self.weight.data[expert] = expanded(vars(self).pop("codes"), tensor)


def expanded(codes, scale):
    return (codes.float() * torch.exp2(scale - 127.0).repeat_interleave(32, -1)).bfloat16()


class RenamesItsScale(Right):
    def load(self, expert, leaf, tensor):
        super().load(expert, leaf.removesuffix("_inv"), tensor)


class DropsItsCodes(Right):
    def load(self, expert, leaf, tensor):
        super().load(expert, leaf if "scale" in leaf else "weight_packed", tensor)


class IsBuiltWide(Right):
    def __init__(self):
        nn.Module.__init__(self)
        self.weight = parameter(torch.bfloat16)


class WantsFloatScales(Right):
    def __init__(self):
        super().__init__()
        self.weight_scale_inv = parameter(torch.float32, SIZE // 32)


class HasWiderBlocks(Right):
    def __init__(self):
        super().__init__()
        self.weight_scale_inv = parameter(torch.uint8, 1)


class HasNarrowerBlocks(Right):
    def __init__(self):
        super().__init__()
        self.weight_scale_inv = parameter(torch.uint8, 4)


class WantsAnotherScale(Right):
    def __init__(self):
        super().__init__()
        self.input_scale = parameter(torch.float32, 1)


class KnowsOtherNames(Right):
    def load(self, expert, leaf, tensor):
        pass


class HasNoShare(KnowsOtherNames):
    def __init__(self):
        nn.Module.__init__(self)


class IsBuiltNarrow(Right):
    entry = WIDE


class KnowsAWideLayerByAnotherName(KnowsOtherNames):
    entry = WIDE

    def __init__(self):
        nn.Module.__init__(self)
        self.codes = parameter(FP8)  # Only a layer with codes is guarded.
        self.matrix = nn.Parameter(torch.zeros(SIZE, SIZE, dtype=torch.bfloat16), requires_grad=False)


class QuantizesByItself(IsBuiltWide):
    entry = WIDE

    def process(self):
        self.weight = nn.Parameter(self.weight.to(FP8), requires_grad=False)


class Engine:
    """Only its second layer is of the given kind."""

    def __init__(self, kind, *, threads=False, frozen=False, **options):
        self.model, self.threads = nn.Module(), threads
        self.model.layers = nn.ModuleList(nn.ModuleDict({"experts": each()}) for each in (Right, kind))
        blank = Blank(self.model)
        for module in self.model.modules():
            self.post_process(module)
        manifest = Manifest((FIRST, replace(kind.entry, frozen=frozen)), qrefit.Recipe(moe="mxfp8"))
        self._qrefit = LocalEngine(Receiver(self, blank, manifest, get_dialect("native"), **options))

    def load(self, tensors):
        for name, tensor in tensors:
            _, layer, _, expert, leaf = name.split(".")
            thread = threading.Thread(
                target=self.model.layers[int(layer)].experts.load, args=(int(expert), leaf, tensor)
            )
            if self.threads:
                thread.start()
                thread.join()
            else:
                thread.run()

    def post_process(self, module):
        if isinstance(module, Right):
            module.process()


WEIGHT, SCALE = r"layers\.1\.experts\.0\.weight", r"layers\.1\.experts\.0\.weight_scale_inv"
FAULTS = {
    RenamesItsScale: f"drops {SCALE} ",
    DropsItsCodes: f"drops {WEIGHT} ",
    IsBuiltWide: rf"{WEIGHT} is mxfp8 .* layers\.1\.experts\.weight as bfloat16",
    WantsFloatScales: f"{SCALE} holds mxfp8 scales as uint8.* float32",
    WantsAnotherScale: r"scale layers\.1\.experts\.input_scale, which mxfp8 does not fill",
    KnowsOtherNames: r"layers\.1\.experts\.weight as float8_e4m3fn, and nothing",
    KnowsAWideLayerByAnotherName: rf"drops {WEIGHT}, and nothing fills its layers\.1\.experts\.matrix",
    HasNoShare: f"drops {WEIGHT} and its scales",
    IsBuiltNarrow: f"{WEIGHT} is bfloat16 .* casts it into .* float8_e4m3fn",
    QuantizesByItself: f"{WEIGHT} is bfloat16 .* quantizes it itself",
}
SEEN_IN_ONE_THREAD = {HasWiderBlocks: f"leaves out scales in {SCALE} ", HasNarrowerBlocks: f"rejects {WEIGHT} in mxfp8"}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("kind", "threads"), [(kind, False) for kind in FAULTS | SEEN_IN_ONE_THREAD] + [(kind, True) for kind in FAULTS]
)
def test_a_wrong_load_is_refused_by_name_as_the_engine_starts(kind, threads, frozen):
    with pytest.raises(RecipeError, match=(FAULTS | SEEN_IN_ONE_THREAD)[kind]) as refusal:
        Engine(kind, threads=threads, frozen=frozen)
    assert "frozen" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:.*slower loader")
@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize(
    "kind", [Right, HoldsTheLastExpert, HasAModuleForEachExpert, ExpandsAfterLoading, ExpandsWhileLoading]
)
def test_a_right_load_passes(kind, threads):
    weights = {e.member_name(index): torch.randn(SIZE, SIZE).bfloat16() for e in (FIRST, MXFP8) for index in range(4)}
    with qrefit.connect(Engine(kind, threads=threads)) as link:
        link.sync(weights)
        assert link.verify(weights) == []


def test_a_rank_may_leave_a_layer_to_another():
    Engine(HasNoShare, gather=lambda names: [names, []])


def drop_one_scale(monkeypatch):
    load, scale = Loader.load, "model.layers.1.self_attn.k_proj.weight_scale"
    monkeypatch.setattr(Loader, "load", lambda self, pairs: load(self, (pair for pair in pairs if pair[0] != scale)))
    return f"drops {scale} "


def test_the_embedded_engine_does_not_start_without_a_scale(monkeypatch):
    with pytest.raises(RecipeError, match=drop_one_scale(monkeypatch)):
        refit.engine()


def test_a_loader_that_goes_wrong_after_the_start_is_refused_before_any_write(monkeypatch):
    engine = refit.engine()
    cause = drop_one_scale(monkeypatch)
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match=f"{cause}.*still serves") as refusal:
        link.sync(refit.weights(1))
    assert "frozen" not in str(refusal.value)


def scale_in_place(attention):
    attention.o_proj.weight.data.mul_(0.5)


def scale_through_out(attention):
    torch.mul(attention.o_proj.weight.data, 0.5, out=attention.o_proj.weight.data)


def derive_anew(attention):
    attention.absorbed = attention.o_proj.weight.T.contiguous()


def derive_in_place(attention):
    attention.absorbed.copy_(attention.o_proj.weight.T)


@pytest.mark.parametrize("afterwards", [scale_in_place, scale_through_out, derive_anew, derive_in_place])
def test_a_loader_may_not_change_other_layers_at_each_call(afterwards):
    """SGLang's MiMo-V2 folds a factor into every layer, and its Kimi-Linear makes new absorbed matrices."""
    manifest = Manifest.resolve(refit.tiny_model("qwen3_moe", 0), qrefit.Recipe())
    loader = Loader(manifest, torch.device("cpu"))
    attention, load = loader.model.model.layers[1].self_attn, loader.load
    attention.o_proj.weight.data.normal_()
    derive_anew(attention)
    loader.load = lambda tensors: (load(tensors), afterwards(attention))
    before = attention.o_proj.weight.clone()
    refusal = pytest.raises(RecipeError, match=r"changes model.layers.1.self_attn.* each time")
    with contextlib.nullcontext() if afterwards is derive_in_place else refusal:
        Receiver(loader, Blank(loader.model), manifest, EmbeddedDialect())
    assert torch.equal(attention.o_proj.weight, before)
