"""A rank learns its share from its loader, and takes just that from runs of any shape and order."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qrefit
from qrefit._dialects import members
from qrefit._formats import FORMATS, families
from qrefit._manifest import Entry, Manifest
from qrefit._plan.boxes import (
    Parcel,
    Run,
    block_of,
    box_bytes,
    copy_box,
    lay_out,
    members_box,
    overlaps,
    run_parts,
    whole_need,
)
from qrefit._receiver import Blank, Receiver, probe_parts
from qrefit._receiver.assembly import Assembly, wanted_of
from qrefit._receiver.trace import without_pools
from qrefit._transport.threads import in_background
from qrefit.engines._embedded.loader import EmbeddedDialect
from tests.live import differing, live_bytes

EXPERTS, ROWS, COLS = 6, 512, 384
ALL = ((0, EXPERTS),), ((0, ROWS),), ((0, COLS),)
CPU = torch.device("cpu")
EVERY_FORMAT = pytest.mark.parametrize("format", [None, *families()])


class Whole(nn.Module):
    """One rank's layer. `pieces` are the views that it keeps of a member's matrix, whichever part that is."""

    experts = range(EXPERTS)
    need = ALL

    def __init__(self, entry):
        super().__init__()
        for part in entry.parts:
            shape = (len(self.experts),)
            if part.shape:
                pieces = self.pieces(torch.empty(part.shape))
                shape += (sum(map(len, pieces)) + 1, pieces[0].shape[1])
            elif part.name == "input_scale":
                shape = (EXPERTS,)  # As SGLang does, it reads those of other ranks' experts too.
            self.register_parameter(part.name, nn.Parameter(torch.ones(shape).to(part.dtype), requires_grad=False))

    def pieces(self, matrix):
        return [matrix]

    def load(self, part, expert, tensor):
        target = getattr(self, part).data
        if part == "input_scale":
            target[expert] = tensor
        elif expert in self.experts and tensor.ndim == 0:
            target[self.experts.index(expert)] = tensor
        elif expert in self.experts:
            target, start = target[self.experts.index(expert)], 0
            for piece in self.pieces(tensor):
                self.copy(target[start : start + len(piece)], piece)
                start += len(piece)
            target[start:].zero_()  # Padding, as of a vocabulary.

    def copy(self, target, piece):
        target.copy_(piece)


class Rows(Whole):
    need = ALL[0], ((256, 512),), ALL[2]

    def pieces(self, matrix):
        return [matrix.chunk(2)[1]]


class Columns(Whole):
    need = *ALL[:2], ((128, 256),)

    def pieces(self, matrix):
        return [matrix.chunk(3, 1)[1]]


class Experts(Whole):
    experts = range(2, 5)
    need = ((2, 5),), *ALL[1:]


class ScatteredExperts(Columns):
    experts = (0, 2, 4, 5)
    need = ((0, 1), (2, 3), (4, 6)), *Columns.need[1:]


class Fused(Whole):
    """Its part of each of two matrices that the checkpoint holds as one."""

    need = ALL[0], ((128, 256), (384, 512)), ALL[2]

    def pieces(self, matrix):
        return matrix.chunk(4)[1::2]


class ReplicatedHeads(Whole):
    need = ALL[0], ((128, 256),), ALL[2]

    def pieces(self, matrix):
        return [matrix.chunk(4)[1]] * 2


class Transposed(Columns):
    def pieces(self, matrix):
        return [matrix.chunk(3, 1)[1].T]


class Flattened(Rows):
    def copy(self, target, piece):
        target.view(-1).copy_(piece.view(-1))


class ThroughATemporary(Columns):
    def copy(self, target, piece):
        target.copy_(piece.contiguous())


class NarrowsATemporary(Columns):
    def pieces(self, matrix):
        return [matrix.T.contiguous().chunk(3)[1]]


class InAPool(Rows):
    def copy(self, target, piece):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(target.copy_, piece).result()


class ChangesATemporary(Rows):
    need = ALL

    def copy(self, target, piece):
        piece = piece.clone()
        piece.view(torch.uint8).bitwise_xor_(1)
        target.copy_(piece)


class Computes(Rows):
    need = ALL

    def copy(self, target, piece):
        target.view(torch.uint8).copy_(piece.view(torch.uint8) ^ 1)


KINDS = [Whole, Rows, Columns, Experts, ScatteredExperts, Fused, ReplicatedHeads, Transposed, Flattened, Computes]
KINDS += [ThroughATemporary, NarrowsATemporary, InAPool, ChangesATemporary]


def entries_of(format, shape=(ROWS, COLS)):
    rule = format and FORMATS[format].rule(None)
    names = [(f"layers.{n}.experts.{{}}.weight", f"layers.{n}") for n in range(2)]
    return tuple(
        Entry(name, shape, torch.bfloat16, EXPERTS, "expert", layer, format=format, rule=rule) for name, layer in names
    )


def weights(entries):
    made = [probe_parts(entry, CPU, random.random()) for entry in entries]
    for parts in made:
        if "input_scale" in parts:
            parts["input_scale"].fill_(float(parts["input_scale"][0]))
    return made


class Engine:
    def __init__(self, kind, entries, loaded):
        self.model = nn.ModuleDict({"layers": nn.ModuleList(kind(entry) for entry in entries)})
        blank, dialect = Blank(self.model), EmbeddedDialect()
        for entry, parts in zip(entries, loaded, strict=True):
            self.load(members(dialect.spell(entry, parts)))
        self.receiver = Receiver(self, blank, Manifest(entries, qrefit.Recipe()), dialect)
        self.live_tensors = self.receiver.live_tensors

    def load(self, tensors):
        for name, tensor in tensors:
            _, layer, _, expert, part = name.split(".")
            self.model.layers[int(layer)].load(
                part.removeprefix("weight_").replace("weight", "data"), int(expert), tensor
            )

    def post_process(self, module):
        pass


def parcel(entries, values, boxes):
    runs, size = lay_out(entries, boxes)
    data = torch.zeros(size, dtype=torch.uint8)
    for run in runs:
        entry = entries[run.entry]
        whole = members_box(entry, 0, entry.count)
        copy_box(entry, values[run.entry], whole, run.box, run_parts(entry, run, data), run.box)
    return Parcel(runs, data)


def whole_boxes(entries):
    return [(index, members_box(entry, 0, entry.count)) for index, entry in enumerate(entries)]


def needed_boxes(entries, share):
    return [
        (index, box) for index, whole in whole_boxes(entries) if index in share for box in overlaps(whole, share[index])
    ]


def fragments(entries, chance):
    """A random tiling of all entries, in random order."""
    boxes = whole_boxes(entries)
    for _ in range(chance.randrange(24)):
        index, box = boxes.pop(chance.randrange(len(boxes)))
        axis = chance.randrange(len(box))
        (start, stop), step = box[axis], block_of(entries[index])[axis]
        edges = sorted({start, chance.randrange(start, stop, step), stop})
        boxes += [(index, (*box[:axis], span, *box[axis + 1 :])) for span in itertools.pairwise(edges)]
    chance.shuffle(boxes)
    return boxes


def send(receiver, entries, values, calls, **options):
    """Each call's boxes go as two parcels, which are overwritten afterwards. Returns the bytes taken and the vote."""
    receiver.begin(**options)
    try:
        taken = 0
        for boxes in calls:
            parcels = [parcel(entries, values, boxes[half::2]) for half in range(2)]
            taken += receiver.receive(parcels)
            for each in parcels:
                each.data.fill_(0x33)
        return taken, receiver.vote()
    finally:
        receiver.end()


def equals_a_cold_load(engine, kind, entries, values):
    return differing(live_bytes(engine), live_bytes(Engine(kind, entries, values))) == []


@EVERY_FORMAT
@pytest.mark.parametrize("kind", KINDS)
def test_the_share_is_what_the_loader_reads_and_is_enough(kind, format):
    entries = entries_of(format)
    engine = Engine(kind, entries, weights(entries))
    receiver = engine.receiver
    receiver.learn()
    share = receiver.share()
    assert share == {0: kind.need, 1: kind.need}
    assert not any("receives all" in notice for notice in receiver.notices.take())
    needed = needed_boxes(entries, share)
    size = sum(box_bytes(entries[index], box) for index, box in needed)
    for boxes in (needed, whole_boxes(entries)):
        values = weights(entries)
        assert send(receiver, entries, values, [boxes]) == (size, [])
        assert equals_a_cold_load(engine, kind, entries, values)
        assert send(receiver, entries, values, [boxes], verify=True) == (size, [])
        assert send(receiver, entries, weights(entries), [boxes], verify=True)[1]
    assert receiver.share() is share


@EVERY_FORMAT
@pytest.mark.parametrize("kind", [Whole, Columns, ScatteredExperts, Fused])
def test_any_fragments_in_any_order_give_a_whole_load_and_repeats_and_holes_are_refused(kind, format):
    entries, chance = entries_of(format), random.Random(f"{kind.__name__} {format}")
    engine = Engine(kind, entries, weights(entries))
    receiver = engine.receiver
    for _ in range(4):
        values, boxes, count = weights(entries), fragments(entries, chance), chance.randint(1, 4)
        send(receiver, entries, values, [boxes[call::count] for call in range(count)])
        assert equals_a_cold_load(engine, kind, entries, values)
        receiver.require_covered(lay_out(entries, boxes)[0])
        needed = [(index, box) for index, box in boxes if list(overlaps(box, kind.need))]
        hole, repeat = chance.sample(needed, 2)
        holed = [each for each in boxes if each != hole]
        for wrong, cause in ((holed, "never arrived"), ([*boxes, repeat], "twice"), ([*holed, repeat], "twice")):
            chance.shuffle(wrong)
            with pytest.raises(qrefit.SyncError, match=cause):
                send(receiver, entries, values, [wrong[::2], wrong[1::2]])
            with pytest.raises(qrefit.SyncError, match=cause):
                receiver.require_covered(lay_out(entries, wrong)[0])


def test_an_overlap_does_not_make_up_for_a_hole_of_its_size():
    entries = entries_of(None)
    receiver = Engine(Whole, entries, weights(entries)).receiver
    boxes = [(0, (ALL[0][0], rows, ALL[2][0])) for rows in ((0, 256), (255, 511))]
    with pytest.raises(qrefit.SyncError, match=r"layers.0.experts.0.weight was sent twice"):
        send(receiver, entries, weights(entries), [boxes])


@pytest.mark.parametrize(("kind", "need"), [(Rows, (ALL[0], ((256, 500),), ((0, 300),))), (Fused, None)])
def test_ragged_blocks_at_the_edges(kind, need):
    class Ragged(kind):
        def pieces(self, matrix):
            quarters = matrix.split(128 if len(matrix) > 4 else 1)
            return quarters[2:] if kind is Rows else quarters[1::2]

    entries = entries_of("fp8", (500, 300))
    engine, values = Engine(Ragged, entries, weights(entries)), weights(entries)
    send(engine.receiver, entries, values, [fragments(entries, random.Random(1))])
    assert engine.receiver.share()[0] == (need or (ALL[0], ((128, 256), (384, 500)), ((0, 300),)))
    assert equals_a_cold_load(engine, Ragged, entries, values)


def test_reads_are_rounded_out_to_blocks():
    class InsideBlocks(Whole):
        def pieces(self, matrix):
            return [matrix[130:300, 3:131] if len(matrix) == ROWS else matrix[1:3, :2]]

    entries = entries_of("fp8")
    engine, values = Engine(InsideBlocks, entries, weights(entries)), weights(entries)
    send(engine.receiver, entries, values, [fragments(entries, random.Random(2))])
    assert engine.receiver.share()[0] == (ALL[0], ((128, 384),), ((0, 256),))
    assert equals_a_cold_load(engine, InsideBlocks, entries, values)


def test_reads_that_make_no_box_need_all_and_say_so():
    class Diagonal(Whole):
        def pieces(self, matrix):
            return [matrix.diagonal()[None]]

    entries = entries_of(None)
    engine, values = Engine(Diagonal, entries, weights(entries)), weights(entries)
    send(engine.receiver, entries, values, [fragments(entries, random.Random(3))])
    assert engine.receiver.share()[0] == whole_need(entries[0])
    assert any("receives all" in notice for notice in engine.receiver.notices.take())
    assert equals_a_cold_load(engine, Diagonal, entries, values)


def test_a_rank_that_holds_only_padding_needs_nothing():
    class Padding(Whole):
        def pieces(self, matrix):
            return [matrix[:0]]

    entries = entries_of(None)
    engine, values = Engine(Padding, entries, weights(entries)), weights(entries)
    assert send(engine.receiver, entries, values, [whole_boxes(entries)]) == (0, [])
    assert engine.receiver.share() == {}


def test_a_layer_of_which_nothing_is_read_is_skipped_and_survives_sleep():
    class Elsewhere(Rows):
        def load(self, part, expert, tensor):
            pass

    entries = entries_of(None)
    engine = Engine(lambda entry: (Rows if entry is entries[0] else Elsewhere)(entry), entries, weights(entries))
    values, receiver = weights(entries), engine.receiver
    send(receiver, entries, values, [whole_boxes(entries)[:1]])
    assert list(receiver.share()) == [0]
    before = live_bytes(engine)
    receiver.sleep()
    for tensor in engine.live_tensors().values():
        tensor.untyped_storage().fill_(0x7F)
    receiver.wake()
    receiver.rebuild([parcel(entries, values, needed_boxes(entries, receiver.share()))], None)
    assert differing(live_bytes(engine), before) == []


@pytest.mark.parametrize("kind", [Whole, Columns, Experts])
def test_a_run_of_the_whole_entry_or_of_just_the_need_is_used_where_it_lies(kind, monkeypatch):
    entries = entries_of("mxfp8")
    receiver, seen = Engine(kind, entries, weights(entries)).receiver, set()
    receiver.learn()
    monkeypatch.setattr(receiver, "_take", lambda _, parts: seen.update(_storages(parts)))
    for boxes in (whole_boxes(entries), needed_boxes(entries, receiver.share())):
        seen.clear()
        receiver.begin()
        receiver.receive([sent := parcel(entries, weights(entries), boxes)])
        assert seen == {sent.data.data_ptr()}


def _storages(parts):
    return {part.untyped_storage().data_ptr() for each in parts.values() for part in each.values()}


def test_verify_shows_a_loader_that_has_come_to_read_outside_the_share(monkeypatch):
    entries = entries_of(None)
    values = [{"data": torch.zeros_like(parts["data"])} for parts in weights(entries)]
    receiver = Engine(Rows, entries, values).receiver
    assert send(receiver, entries, values, [whole_boxes(entries)], verify=True)[1] == []
    monkeypatch.setattr(Rows, "pieces", lambda _, matrix: [matrix.chunk(2)[0]])
    assert send(receiver, entries, values, [whole_boxes(entries)], verify=True)[1]


def test_rebuild_and_roll_back_take_the_share_from_parcels():
    entries = entries_of("nvfp4")
    old, new = weights(entries), weights(entries)
    engine = Engine(ScatteredExperts, entries, old)
    receiver = engine.receiver
    receiver.begin()
    boxes = needed_boxes(entries, receiver.share())
    with pytest.raises(qrefit.SyncError, match=r"layers.1.experts.4.weight never arrived"):
        receiver.rebuild([parcel(entries, new, boxes[:-1])], None)
    assert equals_a_cold_load(engine, ScatteredExperts, entries, old)
    receiver.rebuild([parcel(entries, new, boxes)], ["layers.1"])
    assert equals_a_cold_load(engine, ScatteredExperts, entries, [old[0], new[1]])
    assert receiver.roll_back([parcel(entries, old, [each]) for each in boxes])
    assert equals_a_cold_load(engine, ScatteredExperts, entries, old)


def test_traces_that_overlap_leave_thread_pools_as_they_were():
    submit, inside, first_has_left = ThreadPoolExecutor.submit, threading.Event(), threading.Event()

    def second():
        with without_pools(), ThreadPoolExecutor(1) as pool:
            inside.set()
            first_has_left.wait()
            return pool.submit(threading.get_ident).result() == threading.get_ident()

    with without_pools():
        ran_at_once = in_background("second", second)
        inside.wait()
    first_has_left.set()
    assert ran_at_once.result() and ThreadPoolExecutor.submit is submit


def _experts_two_and_three():
    """The assembly of a rank that needs those of four NVFP4 experts, and the run of one expert."""
    entry = Entry("experts.{}.weight", (2, 16), torch.bfloat16, 4, layer="experts", format="nvfp4")
    manifest = Manifest((entry,), qrefit.Recipe())
    wanted = wanted_of(manifest.entries, {0: (((2, 4),), ((0, 2),), ((0, 16),))})

    def parcel(member):
        run, data = Run(0, members_box(entry, member, 1), 0), torch.zeros(entry.nbytes(1), dtype=torch.uint8)
        run_parts(entry, run, data)["input_scale"].fill_(member)
        return Parcel([run], data)

    return lambda: Assembly(manifest, wanted, torch.device("cpu")), parcel


def test_a_ranks_own_experts_keep_their_input_scales():
    assembly, parcel = _experts_two_and_three()
    [(_, parts)] = assembly().add([parcel(3), parcel(2)])
    assert parts[0]["input_scale"][2:].tolist() == [2, 3]


def test_a_repeat_is_found_after_syncs_that_had_none():
    assembly, parcel = _experts_two_and_three()
    for order in ((2, 3), (2, 3), (3, 2)):
        assert len(list(assembly().add(map(parcel, order)))) == 1
    for _ in range(2):
        with pytest.raises(qrefit.SyncError, match=r"experts\.3\.weight was sent twice"):
            assembly().add(map(parcel, (3, 3)))
