"""One rank's part in an attempt. Between calls every module holds its original objects, whatever has failed."""

import functools
import logging
import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from qrefit._dialects import Dialect
from qrefit._errors import QrefitError, SyncError
from qrefit._manifest import EXPERT, Manifest
from qrefit._manifest.entry import DRAFT
from qrefit._plan.boxes import Need, Parcel, Parts, Run
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.assembly import Assembly, KeptScales, Views, Wanted, wanted_of
from qrefit._receiver.blank import Blank
from qrefit._receiver.census import address, dotted, take_census, whole
from qrefit._receiver.guards import guard_layers, refuse_unplaced
from qrefit._receiver.late import LateTensors
from qrefit._receiver.layer import Layer
from qrefit._receiver.learn import Learner
from qrefit._receiver.probe import probe_parts
from qrefit._receiver.rollback import Rollback
from qrefit._receiver.scope import find_sites, site_of
from qrefit._receiver.site import Image, Notices
from qrefit._receiver.strays import with_strays
from qrefit._receiver.unwritten import Unwritten
from qrefit._weights.stored_scales import StoredScales

_log = logging.getLogger("qrefit.rehearsal")  # Its parent has one line for each of the embedded engine's syncs.


@contextmanager
def _working_on(layer: str) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except QrefitError:
        raise
    except Exception as error:
        raise SyncError(f"The engine failed to rebuild {layer}: {type(error).__name__}: {error}") from error


def _spell(manifest: Manifest, dialect: Dialect, parts: Mapping[int, Parts]) -> Image:
    spelled = (dialect.spell(manifest.entries[index], arrays) for index, arrays in parts.items())
    return [{name: stack.contiguous() for name, stack in stacks.items()} for stacks in spelled]


class Receiver:
    """Rebuilds one rank's live weights from its share of them. It is made right after the cold load, which it repeats.

    It raises RecipeError if that load cannot have given the manifest's model. In an engine of several ranks, `gather`
    takes a list from this rank and returns every rank's.
    """

    def __init__(
        self,
        adapter: Adapter,
        blank: Blank,
        manifest: Manifest,
        dialect: Dialect,
        scales: StoredScales | None = None,
        *,
        gather: Callable[[list[str]], list[list[str]]] = lambda names: [names],
    ) -> None:
        blank.settle()
        self.manifest = manifest
        self.device = next(adapter.model.parameters()).device
        self._modules, self._dialect = dict(blank.modules), dialect
        self.notices = Notices()
        sites = find_sites(manifest.layers, adapter, blank, self.notices)
        self._sites = {name: with_strays(site, manifest, dialect, self.device) for name, site in sites.items()}
        self._elsewhere = guard_layers(self._sites.values(), manifest, dialect)
        refuse_unplaced(set.intersection(*map(set, gather(self._elsewhere))))
        self._unwritten = Unwritten(self._modules)
        self._return_memory()
        cold_paths = self._cold_paths = set(take_census(blank.modules).tensors)
        self._learner = Learner(
            manifest.entries, dialect, functools.partial(_spell, manifest, dialect), self.device, cold_paths
        )
        self._late = LateTensors(self._modules, cold_paths)
        self._layers: dict[str, Layer] = {}
        self._share: dict[int, Need] = {}
        self._wanted: dict[int, Wanted] = {}
        self._direct: set[str] = set()  # The layers that are written entry by entry.
        self._scales = KeptScales(manifest, scales)
        self._rollback = Rollback(self.device, self.notices)
        # No sync need bring a draft, so nothing later would mend it, and no image need hold it.
        self._draft_rollback, self._draft_place = Rollback(self.device, self.notices), "auto"
        self._assembly: Assembly | None = None
        self._views = Views()
        self._verifying = False
        self._written: list[str] = []
        self._differing: list[str] = []
        self._asleep: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._foreign: set[int] = set()  # The addresses of storages that it never reads.

    def add_draft(self, adapter: Adapter, blank: Blank) -> None:
        """Takes in a draft model, right after its cold load. `blank` is of a module that holds it under a new name."""
        blank.settle()
        modules = {name: module for name, module in blank.modules.items() if name}
        self._modules |= modules
        self._unwritten.record(modules, replaceable=True)
        # Its loader may keep a table of token ids, which no sync sends.
        cold_paths = [path for path, tensor in take_census(modules).tensors.items() if tensor.is_floating_point()]
        self._cold_paths.update(cold_paths)
        self._late.add(cold_paths)
        if self.manifest.draft:
            site = self._sites[DRAFT] = site_of(DRAFT, list(modules), adapter, blank, self.notices)
            self._elsewhere += guard_layers([site], self.manifest, self._dialect)

    def leave_alone(self, tensors: Iterable[torch.Tensor]) -> None:
        """Never reads these, nor views of them. For a KV cache that modules hold, which is unmapped in a sleep."""
        self._foreign.update(map(address, tensors))
        held = take_census(self._modules).tensors
        self._late.add([path for path, tensor in held.items() if address(tensor) in self._foreign])

    def is_calibrated(self) -> bool:
        """Whether it has NVFP4 activation scales of a checkpoint or a trainer."""
        return self._scales.are_measured()

    def live_tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor that the model's modules can reach, but for those that it leaves alone."""
        held = take_census(self._modules).tensors
        return {dotted(path): tensor for path, tensor in held.items() if address(tensor) not in self._foreign}

    def learn(self) -> None:
        """Rehearses each layer that is new or was rebound. A back end that cannot be refitted fails here."""
        entries, learned, started = self.manifest.entries, {}, time.perf_counter()
        for name, indices in self.manifest.layers.items():
            if all(entries[i].frozen for i in indices) or (name in self._layers and self._layers[name].is_current()):
                continue
            site = self._sites[name]
            with _working_on(name):
                refuse_unplaced(set(guard_layers([site], self.manifest, self._dialect)).difference(self._elsewhere))
                learned[name] = self._learner.learn(site, indices)
        if DRAFT in learned:
            self._refuse_shared(learned[DRAFT])
        if learned:
            self._layers |= learned
            share = dict(sorted(need for layer in self._layers.values() for need in layer.needs.items()))
            if share != self._share:
                self._share, self._wanted = share, wanted_of(entries, share)
            # A layer's activation scales are filled in together, and a draft's rollback copy is made as it comes.
            whole_only = {DRAFT, *(entry.layer for entry in entries if entry.has_global)}
            self._direct = {name for name, layer in self._layers.items() if layer.is_direct} - whole_only
            self._return_memory()
            _log.info("qrefit rehearsed %d layers in %.1f s.", len(learned), time.perf_counter() - started)

    def forget(self, layers: Collection[str]) -> None:
        """For layers that the engine now loads otherwise, as after it has moved experts. They are learned anew."""
        for name in layers:
            self._layers.pop(name, None)
        self._learner.forget()

    def _refuse_shared(self, draft: Layer) -> None:
        own = {name: module for name, module in self._modules.items() if name not in draft.site.scope}
        held = {address(tensor): path for path, tensor in take_census(own).tensors.items()}
        for path, tensor in draft.live.items():
            if address(tensor) in held:
                raise SyncError(
                    f"The engine's {dotted(path)} is the model's own {dotted(held[address(tensor)])}, so a refit of "
                    "the draft would overwrite that. Add the draft to the recipe's `frozen`."
                )

    def share(self) -> dict[int, Need]:
        """What this rank's loader reads of each entry, as of the last `learn`. It is one object until that changes."""
        return self._share

    def dropped(self) -> list[str]:
        """The tensors that this rank's loader makes no use of. Weight-only kernels may drop activation scales."""
        names = (
            name + stack if stack.startswith(".") else stack
            for name, layer in self._layers.items()
            if name != DRAFT  # A checkpoint may hold more draft layers than the engine uses.
            for stack in layer.plan.unused
        )
        return [name.replace(EXPERT, "0") for name in names if not name.rpartition(".")[2].startswith("input_")]

    def begin(self, *, rollback: str | None = None, verify: bool = False) -> str | None:
        """Opens an attempt, and says where its rollback copy is. Live storage is not written yet."""
        self._scales.settle()
        self.learn()
        self._assembly = Assembly(self.manifest, self._wanted, self.device, self._views, () if verify else self._direct)
        self._verifying, self._written, self._differing = verify, [], []
        self._draft_place = "gpu" if rollback == "reserved" else rollback or "auto"
        if rollback is not None:
            with _working_on("its rollback copy"):
                self._rollback.open({name: layer.storages for name, layer in self.own_layers().items()}, rollback)
        elif not verify:
            self._rollback.release()
        return self._rollback.place

    def own_layers(self) -> dict[str, Layer]:
        """Those that every sync writes in this rank."""
        return {name: layer for name, layer in self._layers.items() if layer.needs and name != DRAFT}

    def _new_assembly(self) -> Assembly:
        return Assembly(self.manifest, self._wanted, self.device)

    def _open_assembly(self) -> Assembly:
        if self._assembly is None:
            raise SyncError("This rank has no open attempt.")
        return self._assembly

    def receive(self, parcels: Sequence[Parcel]) -> int:
        """Takes this rank's share of the parcels, and rebuilds or verifies the layers that it completes.

        Returns the number of bytes taken. The parcels' memory may then be reused.
        """
        assembly = self._open_assembly()
        before = assembly.nbytes
        self._take_all(assembly.add(parcels))
        return assembly.nbytes - before

    def lacks_some(self) -> bool:
        """Whether more of its share has to come in this attempt."""
        return next(self._open_assembly().incomplete(), None) is not None

    def rebuild(self, parcels: Sequence[Parcel], layers: Collection[str] | None = None) -> None:
        """Rebuilds these layers, or all, from parcels that hold their whole share. It needs no open attempt."""
        if layers is not None:
            entries, layers = self.manifest.entries, set(layers)
            parcels = [Parcel([run for run in runs if entries[run.entry].layer in layers], d) for runs, d in parcels]
        assembly = self._new_assembly()
        complete = assembly.add(parcels)
        assembly.require_complete(layers)
        self._take_all(complete)

    def require_covered(self, runs: Iterable[Run]) -> None:
        """Raises unless the runs hold all of this rank's share exactly once."""
        assembly = self._new_assembly()
        for run in runs:
            assembly.admit(run)
        assembly.require_complete()

    def _storages(self) -> set[int]:
        """The addresses of the storages that a sync writes."""
        return set[int]().union(*(layer.addresses for layer in self._layers.values() if layer.needs))

    def _take_all(self, layers: Iterable[tuple[str, dict[int, Parts]]]) -> None:
        try:
            for name, parts in layers:
                self._take(name, parts)
                del parts  # Frees this layer's staging before the next one's is made.
        finally:
            self.wait()

    def _take(self, name: str, parts: Mapping[int, Parts]) -> None:
        with _working_on(name):
            parts = self._scales.filled(name, parts, adopt=not self._verifying)
            if self._verifying:
                image = _spell(self.manifest, self._dialect, self._amid_filler(name, parts))
                self._differing += self._layers[name].differences(image)
            else:
                if not self._written:
                    self._late.find(self._storages())
                if name == DRAFT:
                    self._draft_rollback.open({name: self._layers[name].storages}, self._draft_place)
                if name not in self._written:
                    self._written.append(name)
                self._layers[name].refit(_spell(self.manifest, self._dialect, parts))

    def _amid_filler(self, name: str, parts: Mapping[int, Parts]) -> dict[int, Parts]:
        """A layer's whole entries, with random weights outside the share, which show if the loader reads them."""
        entries, level = self.manifest.entries, random.SystemRandom().uniform(0, 8)
        filled = {}
        for index in self.manifest.layers[name]:
            if index in parts and self._wanted[index].is_whole:
                filled[index] = parts[index]
            elif not entries[index].frozen:
                filled[index] = probe_parts(entries[index], self.device, level)
                if index in parts:
                    self._wanted[index].spread(parts[index], filled[index])
        return filled

    def vote(self, *, staged: bool = False) -> list[str]:
        """Raises unless every entry has arrived. For a verification, returns the tensors that differ."""
        if not staged:
            self._open_assembly().require_complete()
        if self._verifying:
            self._late.find(written := self._storages())
            return self._differing + self._late.differences() + self._unwritten.differences(written)
        self._refresh()
        return []

    def _refresh(self) -> None:
        with _working_on("what it derives from its weights"):
            self._late.refresh()
        self.wait()

    def roll_back(self, parcels: Sequence[Parcel] | None = None) -> bool:
        """Undoes the attempt, from `parcels` or from its copy. Returns whether live storage is as it was before."""
        self._scales.roll_back()
        if not self._written:
            return True
        if DRAFT in self._written:
            with _working_on("its previous draft"):
                self._draft_rollback.restore([DRAFT])
            self._written.remove(DRAFT)
        if parcels is not None:
            self.rebuild(parcels, set(self._written))
        elif self._rollback.place:
            with _working_on("its previous weights"):
                self._rollback.restore(self._written)
        elif self._written:
            return False
        self._refresh()
        self._written = []
        return True

    def end(self) -> None:
        """Frees the attempt's staging and its rollback copy."""
        self._assembly, self._verifying, self._written = None, False, []
        self._scales.settle()
        self._views.turn()
        self._rollback.close()
        self._draft_rollback.close()
        self._return_memory()

    def let_go(self) -> None:
        """Of the buffers that parcels have come in."""
        self._views.turn()
        self._views.turn()

    def release(self) -> None:
        """Returns the memory that is reserved for a rollback copy, and what the allocator caches."""
        self._rollback.release()
        self._return_memory()

    def sleep(self) -> None:
        """Before the engine wipes its memory: saves on the host all that a sync would not write again."""
        self.learn()
        self._late.find(self._storages())
        layers = self.own_layers().values()
        rewritten = {address(storage) for layer in layers for storage in layer.storages}
        rewritten -= {address(layer.in_place[seed]) for layer in layers for seed in layer.unchanged}
        storages = {address(tensor): whole(tensor) for tensor in self.live_tensors().values()}
        self._asleep = [(each, each.to("cpu", copy=True)) for key, each in storages.items() if key not in rewritten]

    def wake(self) -> None:
        with _working_on("its frozen tensors"):
            for storage, saved in self._asleep:
                storage.copy_(saved)
        self._asleep = []

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _return_memory(self) -> None:
        """A colocated trainer cannot use what this process's allocator merely caches."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
