"""Learns a stand-in for a post-processing step that loops over experts in Python, at thousands of launches a layer.

Such steps mostly rearrange bytes. So each large output is made by one learned gather, each small one by a tape of the
engine's own operations, and the rest is constant. No layout is written down here: all of it is observed, and a short
cut is used only for a layer on which it gave the engine's bytes.
"""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from qrefit._dialects.dialect import is_whole
from qrefit._kernels.gather_table import Gather
from qrefit._receiver.census import Census, Path, address, take_census, whole
from qrefit._receiver.layer import Shortcut
from qrefit._receiver.permutation import learn_codes, learn_scales
from qrefit._receiver.site import Image, Plan, Site, Staging
from qrefit._receiver.tape import Recorder, Taint

# A step with fewer operations is about as fast as its short cut.
MIN_OPERATIONS = 48
_MIN_BLOCK_BYTES = 256
_MAX_TAPE = 32
# The scales that qrefit's formats can give.
_ALPHABETS = {torch.uint8: range(255), torch.float8_e4m3fn: range(0x7F)}
_DIMMING = 0x30  # Taken from a scale's byte. It leaves each of a probe's valid, and far smaller.

Storages = dict[int, torch.Tensor]  # By the index of the blank storage in its site.


class _Study:
    """Runs one module's post-processing on chosen inputs."""

    def __init__(self, site: Site, plan: Plan, name: str, outputs: list[Path]) -> None:
        self._site, self._plan, self._name, self._outputs = site, plan, name, outputs
        self._inputs = [index for index in plan.written if site.seeds[index] in site.blank.seeds[name]]

    def load(self, image: Image) -> Storages:
        staging = Staging()
        self._site.load_by(self._plan, image, staging)
        return {index: staging[self._site.seeds[index]] for index in self._inputs}

    def run(self, inputs: Storages, watch: Callable[[Storages], Any] | None = None) -> tuple[Census, Any]:
        site, staging, copies = self._site, Staging(), {index: storage.clone() for index, storage in inputs.items()}
        staging.update({site.seeds[index]: storage for index, storage in copies.items()})
        with site.staged([self._name], staging):
            with watch(copies) if watch else contextlib.nullcontext() as watcher:
                site.post_process([self._name])
            census = take_census(site.modules([self._name]))
        outputs = {path: whole(census.tensors[(self._name, *path)]) for path in self._outputs}
        return Census(outputs, census.constants), watcher

    def dependencies(self, inputs: Storages, others: Storages) -> tuple[Census, dict[Path, set[int]]] | None:
        """Operations show what derives from what. Changing one input at a time shows it for hand-written kernels."""
        base, taint = self.run(inputs, Taint)
        found = {path: set(taint.sources.get(address(storage), ())) for path, storage in base.tensors.items()}
        if taint.read_as_numbers:
            return None
        del taint
        for index in inputs:
            changed, _ = self.run(inputs | {index: others[index]})
            if changed.constants != base.constants:
                return None
            for path, storage in changed.tensors.items():
                if not torch.equal(storage, base.tensors[path]):
                    found[path].add(index)
        return base, found

    def alphabet(self, index: int, image: Image) -> range | None:
        """The values of an input that a back end may recode, or None if it only moves them, as it does BF16 scales."""
        stack = next(copy.stack for copy in self._plan.copies if copy.storage == index and copy.stack)
        dtype = self._site.stacks(image)[stack].dtype
        is_recoded = "scale" in stack.rpartition(".")[2] and dtype != torch.bfloat16
        return _ALPHABETS.get(dtype, range(0)) if is_recoded else None

    def gather(
        self, inputs: Storages, index: int, path: Path, base: Census, apart: Collection[Path], image: Image
    ) -> Gather | None:
        """One expert keeps its bytes in every trial. If its output changes, or one `apart`, no table will do."""
        copies = [copy for copy in self._plan.copies if copy.storage == index and copy.stack]
        blocks, source = max((copy.shape[0] for copy in copies), default=1), inputs[index]
        size, steady = len(base.tensors[path]), list[bool]()
        if blocks == 1:  # A loader that takes whole stacks copies all of its experts at once, and so their biases.
            blocks = next((copy.shape[1] for copy in self._plan.copies if is_whole([copy.stack or ""])), 1)
        if blocks == 1 or len(source) % blocks or size % blocks or len(source) < blocks * _MIN_BLOCK_BYTES:
            return None

        def respond(rows: torch.Tensor) -> torch.Tensor:
            answers = []
            for chunk in rows.split(blocks - 1):
                filled = source.clone().view(blocks, -1)
                filled[: len(chunk)] = chunk
                outputs = self.run(inputs | {index: filled.view(-1)})[0].tensors
                out = outputs[path].view(blocks, -1)
                steady.append(torch.equal(out[-1], base.tensors[path].view(blocks, -1)[-1]))
                steady.extend(torch.equal(outputs[other], base.tensors[other]) for other in apart)
                answers.append(out[: len(chunk)].clone())
            return torch.cat(answers)

        shape, alphabet = (blocks, len(source) // blocks, source.device), self.alphabet(index, image)
        if alphabet is None:
            gather = learn_codes(respond, *shape)
        else:
            gather = learn_scales(respond, *shape, alphabet) if alphabet else None
        return gather if all(steady) else None

    def guarded(self, shortcut: Shortcut, inputs: Storages, image: Image) -> Shortcut:
        """A step may normalize scales by their largest, as vLLM's Marlin does. All trials so far had the same one."""
        scales = {index for index, _ in shortcut.gathers.values() if self.alphabet(index, image)}
        dimmed = inputs | {index: inputs[index].clamp(min=_DIMMING) - _DIMMING for index in scales}
        least = inputs | {index: inputs[index].clamp(max=1) for index in scales}
        if not scales or all(shortcut.gives(each.__getitem__, self.run(each)[0].tensors) for each in (dimmed, least)):
            return shortcut
        return replace(shortcut, peaks={index: int(inputs[index].max()) for index in scales})


def propose_shortcut(
    site: Site, plan: Plan, name: str, outputs: list[Path], probe: Callable[[], Image]
) -> Shortcut | None:
    """None if the module's post-processing does more than a short cut can."""
    study, image = _Study(site, plan, name, outputs), probe()
    inputs = study.load(image)
    if not (observed := study.dependencies(inputs, study.load(probe()))):
        return None
    base, dependencies = observed
    gathers = {}
    for path, sources in dependencies.items():
        if len(sources) == 1:
            [index] = sources
            apart = [other for other, its in dependencies.items() if index not in its]
            if gather := study.gather(inputs, index, path, base, apart, image):
                gathers[path] = index, gather
    taped = [path for path, sources in dependencies.items() if sources and path not in gathers]
    tape_inputs = frozenset(index for path in taped for index in dependencies[path])
    result, recorder = study.run(inputs, lambda copies: Recorder({index: copies[index] for index in tape_inputs}))
    numbers = {path: recorder.numbers.get(address(result.tensors[path])) for path in taped}
    if len(recorder.tape.steps) > _MAX_TAPE or None in numbers.values():
        return None
    constants = {path: base.tensors[path] for path, sources in dependencies.items() if not sources}
    return study.guarded(Shortcut(gathers, constants, recorder.tape, tape_inputs, numbers), inputs, image)
