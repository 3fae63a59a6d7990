"""Back ends with habits that break other tools. Each goes A, B, A and equals its cold loads, or is refused."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import qrefit
from qrefit._dialects import get_dialect
from qrefit._manifest import Entry, Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._transaction import LocalEngine
from tests.live import addresses, differing, live_bytes

EXPERTS, SIZE = 6, 16
ENTRIES = tuple(
    Entry(f"layers.{layer}.experts.{{}}.weight", (SIZE, SIZE), torch.bfloat16, EXPERTS, layer=f"layers.{layer}")
    for layer in range(2)
)


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    names = [entry.member_name(member) for entry in ENTRIES for member in range(EXPERTS)]
    return {name: torch.randn(SIZE, SIZE, generator=generator).bfloat16() for name in names}


class Plain(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.weight = parameter(torch.empty(EXPERTS, SIZE, SIZE, dtype=torch.bfloat16))
        self.register_buffer("table", torch.arange(8.0), persistent=False)

    def load(self, expert, tensor):
        self.weight.data[expert].copy_(tensor)

    def process(self):
        pass


class LosesItsLoader(Plain):
    def __init__(self):
        super().__init__()
        self.weight.weight_loader = lambda target, expert, tensor: target.data[expert].copy_(tensor)

    def load(self, expert, tensor):
        self.weight.weight_loader(self.weight, expert, tensor)

    def process(self):
        self.weight = parameter(self.weight.mT.contiguous())


class ShufflesOnce(Plain):
    def process(self):
        if not getattr(self.weight, "shuffled", False):
            self.weight.data.copy_(self.weight.roll(1, -1))
            self.weight.shuffled = True


class ShufflesUnseen(Plain):
    """As a hand-written kernel does: in place, and with no PyTorch operation."""

    def process(self):
        raw = self.weight.data.view(torch.int16).numpy()
        raw[:] = raw[::-1].copy()


class Derives(Plain):
    def __init__(self):
        super().__init__()
        self.alpha = parameter(torch.ones(EXPERTS))
        self.method = SimpleNamespace(cache={})
        self.flat = self.weight.view(-1)

    def process(self):
        self.alpha.data *= self.weight.float().amax((1, 2))
        self.method.cache["norms"] = [self.weight.float().norm(dim=-1).T]
        self.wide = self.weight.sum().expand(4, 4)


class Pads(Plain):
    def __init__(self):
        super().__init__()
        self.weight = parameter(torch.full((EXPERTS, SIZE + 2, SIZE), 3, dtype=torch.bfloat16))

    def load(self, expert, tensor):
        self.weight.data[expert, :SIZE].copy_(tensor)
        self.weight.data[expert, -1].fill_(0)

    def process(self):
        self.weight.data.mul_(2)


class Shards(Plain):
    """One rank of several: some experts, half of the columns, transposed and widened."""

    def __init__(self):
        super().__init__()
        self.weight = parameter(torch.empty(3, SIZE // 2, SIZE))

    def load(self, expert, tensor):
        if expert in (4, 1, 5):
            self.weight.data[(4, 1, 5).index(expert)] = tensor[:, SIZE // 2 :].T


class CachesAFlag(Plain):
    def load(self, expert, tensor):
        self.pads = False
        super().load(expert, tensor)


class Computes(Plain):
    def load(self, expert, tensor):
        self.weight.data[expert] = tensor + 1


class LoadsInThreads(Plain):
    def load(self, expert, tensor):
        thread = threading.Thread(target=super().load, args=(expert, tensor))
        thread.start() if expert % 2 else thread.run()
        while thread.is_alive():
            thread.join()


class CountsItsLoads(Plain):
    def __init__(self):
        super().__init__()
        self.loaded = set()

    def load(self, expert, tensor):
        self.loaded.add(expert)
        super().load(expert, tensor)

    def process(self):
        self.weight.data.mul_(len(self.loaded))


class Engine:
    def __init__(self, kind, seed):
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(nn.ModuleDict({"experts": kind()}) for _ in ENTRIES)
        self.loads = 0
        blank = Blank(self.model)
        self.load(weights(seed).items())
        for module in self.model.modules():
            self.post_process(module)
        receiver = Receiver(self, blank, Manifest(ENTRIES, qrefit.Recipe()), get_dialect("native"))
        self._qrefit, self.live_tensors = LocalEngine(receiver), receiver.live_tensors

    def load(self, tensors):
        self.loads += 1
        for name, tensor in tensors:
            _, layer, _, expert, _ = name.split(".")
            self.model.layers[int(layer)].experts.load(int(expert), tensor)

    def post_process(self, module):
        if isinstance(module, Plain):
            module.process()


def snapshot(engine):
    return live_bytes(
        SimpleNamespace(live_tensors=lambda: {n: t.contiguous() for n, t in engine.live_tensors().items()})
    )


BY_PLAN = [Plain, LosesItsLoader, ShufflesOnce, ShufflesUnseen, Derives, Pads, Shards, CachesAFlag]
BY_LOADER = [Computes, LoadsInThreads, CountsItsLoads]


@pytest.mark.parametrize("kind", BY_PLAN + BY_LOADER)
def test_there_and_back(kind, recwarn):
    engine = Engine(kind, 0)
    before, objects = addresses(engine), list(engine.model.parameters())
    with qrefit.connect(engine) as link:
        for seed in (1, 0, 1):
            loads = engine.loads
            link.sync(weights(seed))
            by_loader = engine.loads > loads
            assert differing(snapshot(engine), snapshot(Engine(kind, seed))) == []
            assert link.verify(weights(seed)) == [] != link.verify(weights(2))
    assert by_loader == (kind in BY_LOADER)
    assert ["slower loader" in str(warning.message) for warning in recwarn] == [True] * by_loader
    assert addresses(engine) == before
    assert all(old is new for old, new in zip(objects, engine.model.parameters(), strict=True))


@pytest.mark.parametrize("kind", [Derives, Pads])
def test_one_sync_after_a_sleep_that_wipes_equals_a_cold_load(kind):
    engine = Engine(kind, 0)

    def wipe():
        for tensor in engine.live_tensors().values():
            tensor.untyped_storage().fill_(0x7F)

    with qrefit.connect(engine) as link:
        engine._qrefit.coordinator.sleep(wipe, wipes=True)
        with pytest.raises(qrefit.SyncError, match=r"released.*blocked"):
            link.sync(weights(1))
        engine._qrefit.coordinator.wake()
        assert link.sync(weights(1)).rollback is None
    assert differing(snapshot(engine), snapshot(Engine(kind, 1))) == []


def test_a_tensor_that_something_else_rebound_is_followed():
    engine = Engine(Plain, 0)
    with qrefit.connect(engine) as link:
        link.sync(weights(0))
        weight = engine.model.layers[1].experts.weight
        weight.data = weight.clone()
        link.sync(weights(1))
    assert differing(snapshot(engine), snapshot(Engine(Plain, 1))) == []


def test_a_tensor_that_was_transposed_at_its_address_since_the_rehearsal_is_refused():
    engine = Engine(Plain, 0)
    engine._qrefit._rank.learn_ahead()
    weight = engine.model.layers[1].experts.weight
    weight.data = weight.mT
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match=r"weight is live with .* stride"):
        link.sync(weights(1))


def test_a_rehearsal_that_fails_at_the_start_is_logged_and_tried_again(monkeypatch, caplog):
    engine = Engine(Plain, 0)
    with monkeypatch.context() as patch:
        patch.setattr(Plain, "process", lambda self: 1 / 0)
        engine._qrefit._rank.learn_ahead()
    assert "could not rehearse" in caplog.text and "ZeroDivisionError" in caplog.text
    with qrefit.connect(engine) as link:
        link.sync(weights(1))
    assert differing(snapshot(engine), snapshot(Engine(Plain, 1))) == []


class DropsItsWeights(Plain):
    def load(self, expert, tensor):
        pass


class ShapeFollowsValues(Plain):
    def process(self):
        self.positive = self.weight[self.weight > 0]


class AliasFollowsValues(Plain):
    def process(self):
        self.other = self.weight.data if self.weight.amax() > 1 else self.weight.clone()


class BakesInANumber(Plain):
    def process(self):
        self.largest = float(self.weight.amax())


class FlagsOnlySomeWeights(Plain):
    def __init__(self):
        super().__init__()
        self.special = False

    def process(self):
        self.special = torch.equal(self.weight[0], weights(1)["layers.0.experts.0.weight"])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (FlagsOnlySomeWeights, r"layers\.0\.experts\.special would change"),
        (DropsItsWeights, r"drops layers\.0\.experts\.0\.weight"),
        (ShapeFollowsValues, r"layers\.\d\.experts\.positive is live with shape"),
        (AliasFollowsValues, r"layers\.0\.experts\.other shares its storage"),
        (BakesInANumber, r"layers\.0\.experts\.largest would change"),
    ],
)
def test_what_cannot_be_refitted_is_refused_by_name(kind, cause):
    engine = Engine(kind, 0)
    before = snapshot(engine)
    with qrefit.connect(engine) as link, pytest.raises(qrefit.SyncError, match=f"{cause}.*still serves version 0"):
        link.sync(weights(1))
    assert differing(snapshot(engine), before) == []
