"""Post-processing that loops over experts is replaced only where the replacement is the same function."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qrefit
from qrefit._dialects import members
from qrefit._manifest import Entry, Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._sender import quantized_runs
from qrefit._transaction import LocalEngine
from qrefit.engines._embedded.loader import EmbeddedDialect
from tests.live import addresses, differing, live_bytes

EXPERTS, ROWS, COLS = 20, 48, 192
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def weights(seed):
    """With magnitudes that reach every scale, and a block of zeros. Without a seed, nothing but zeros."""
    if seed is None:
        return {name: torch.zeros_like(weight) for name, weight in weights(0).items()}
    generator = torch.Generator().manual_seed(seed)
    stacks = torch.randn(2, EXPERTS, ROWS, COLS, generator=generator)
    stacks *= 2.0 ** torch.randint(-24, 4, (2, EXPERTS, ROWS, 1), generator=generator) * (1 + seed)
    stacks[..., 0, :32] = 0
    return {f"layers.{n}.experts.{e}.weight": stacks[n, e].bfloat16() for n in range(2) for e in range(EXPERTS)}


def each_expert(function, stack):
    return nn.Parameter(torch.stack([function(expert) for expert in stack]), requires_grad=False)


def interleave_nibbles(codes):
    halves = torch.stack([codes & 15, codes >> 4], -1).view(-1, 2, COLS // 4, 4).transpose(1, 2)
    halves = halves.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]
    return (halves[:, 0::2] | halves[:, 1::2] << 4).view(torch.int32)


def tile_and_pad(scale):
    return F.pad(scale.view(torch.uint8).T, (0, 16), value=7).contiguous()


class Repacks(nn.Module):
    """As Marlin does: nibbles move, scales are padded and recoded, and small values are derived."""

    runs = 0

    def process(self):
        type(self).runs += 1
        self.data = each_expert(interleave_nibbles, self.data.view(torch.uint8))
        self.scale = each_expert(self.convert, self.scale)
        self.workspace = torch.zeros(8, device=self.data.device)
        if hasattr(self, "global_scale"):
            self.derive()

    def convert(self, scale):
        return tile_and_pad(scale) ^ 0x55

    def derive(self):
        if not torch.equal(self.input_scale, self.input_scale.abs()):
            raise ValueError("negative")
        self.alpha = (self.global_scale * self.input_scale.max()).bfloat16()
        self.global_scale.data.reciprocal_()


class ShufflesInPlace(Repacks):
    def process(self):
        type(self).runs += 1
        for expert in self.data.view(torch.uint8):
            expert.copy_(expert.flip(0).roll(4, 1))


class Branches(Repacks):
    """Takes another branch on real weights than on any probe."""

    def derive(self):
        self.alpha = self.global_scale * (2 if bool(self.global_scale.max() > 0.002) else 1)


class RescalesByItsMaximum(Repacks):
    def convert(self, scale):
        raw = tile_and_pad(scale)
        return raw + (0xFE - raw.max())


class DiffersByExpert(Repacks):
    def process(self):
        super().process()
        self.data.data[-1] = self.data[-1].flip(0)


class KeepsAMaximum(Repacks):
    """The same for all probes, since each reaches the largest value that probes have."""

    def process(self):
        self.largest = self.scale.view(torch.uint8).max()
        super().process()


class NormalizesByThePeak(Repacks):
    """As vLLM's Marlin, by a test whose answer is the same for all weights that reach NVFP4's largest scale."""

    def process(self):
        if self.scale.view(torch.uint8).max() < 0x7E:
            self.scale.data.view(torch.uint8).add_(1)
        super().process()


class NormalizesOnlyTinyScales(Repacks):
    def process(self):
        if self.scale.view(torch.uint8).max() < 0x38:
            self.scale.data.view(torch.uint8).add_(8)
        super().process()


class LiftsSmallScales(Repacks):
    """One small scale changes those of all experts. No probe has any."""

    def process(self):
        if (self.scale.view(torch.uint8) < 4).any():
            self.scale.data.view(torch.uint8).bitwise_xor_(1)
        super().process()


class Engine:
    def __init__(self, kind, format, seed, device):
        rule = qrefit._formats.FORMATS[format].rule(None)
        entries = tuple(
            Entry(f"layers.{n}.experts.{{}}.weight", (ROWS, COLS), torch.bfloat16, EXPERTS, "expert", f"layers.{n}")
            for n in range(2)
        )
        manifest = Manifest(
            tuple(Entry(**vars(e) | {"format": format, "rule": rule}) for e in entries), qrefit.Recipe()
        )
        self.model = nn.ModuleDict({"layers": nn.ModuleList(kind() for _ in entries)})
        for module in self.model.layers:
            for part in manifest.entries[0].parts:
                blank = torch.zeros(EXPERTS, *part.shape, dtype=part.dtype, device=device)
                module.register_parameter(part.name, nn.Parameter(blank, requires_grad=False))
        blank, dialect = Blank(self.model), EmbeddedDialect()
        for entry, first, parts in quantized_runs(manifest, weights(seed)):
            self.load(members(dialect.spell(entry, parts), first))
        for module in self.model.layers:
            module.process()
        receiver = Receiver(self, blank, manifest, dialect)
        self._qrefit, self.live_tensors = LocalEngine(receiver), receiver.live_tensors

    def load(self, tensors):
        for name, tensor in tensors:
            _, layer, _, expert, part = name.split(".")
            getattr(self.model.layers[int(layer)], part.removeprefix("weight_").replace("weight", "data")).data[
                int(expert)
            ].copy_(tensor)

    def post_process(self, module):
        if isinstance(module, Repacks):
            module.process()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "format", "replaced"),
    [
        (Repacks, "mxfp4", True),
        (Repacks, "nvfp4", True),
        (ShufflesInPlace, "mxfp8", True),
        (Branches, "nvfp4", False),
        (RescalesByItsMaximum, "mxfp4", False),
        (DiffersByExpert, "mxfp4", False),
        (KeepsAMaximum, "mxfp4", None),
        (NormalizesByThePeak, "nvfp4", True),
        (LiftsSmallScales, "nvfp4", False),
    ],
)
def test_a_refit_equals_a_cold_load(kind, format, replaced, device, recwarn):
    engine = Engine(kind, format, 0, device)
    before = addresses(engine)
    with qrefit.connect(engine) as link:
        for seed in (1, 0, 2):
            runs = kind.runs
            link.sync(weights(seed))
            ran = kind.runs > runs
            assert differing(live_bytes(engine), live_bytes(Engine(kind, format, seed, device))) == []
    assert addresses(engine) == before
    assert replaced in (None, not ran)
    assert ran == any("slower" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [NormalizesByThePeak, NormalizesOnlyTinyScales])
def test_weights_without_the_peak_that_a_short_cut_counts_on_take_the_engines_own_code(kind, device):
    engine = Engine(kind, "nvfp4", 0, device)
    with qrefit.connect(engine) as link, pytest.warns(UserWarning, match="These weights take layers.0 through"):
        link.sync(weights(None))
    assert differing(live_bytes(engine), live_bytes(Engine(kind, "nvfp4", None, device))) == []
