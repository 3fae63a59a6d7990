"""Learns a stand-in for a post-processing step that loops over experts in Python, at thousands of launches a layer.

Such steps mostly rearrange bytes. So each large output is made by one learned gather, each small one by a tape of the
engine's own operations, and the rest is constant. No layout is written down here: all of it is observed, and a short
cut is used only for a layer on which it gave the engine's bytes.
"""

import contextlib
from collections.abc import Callable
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

    def gather(self, inputs: Storages, index: int, path: Path, size: int, image: Image) -> Gather | None:
        copies = [copy for copy in self._plan.copies if copy.storage == index and copy.stack]
        blocks, source = max((copy.shape[0] for copy in copies), default=1), inputs[index]
        if blocks == 1:  # A loader that takes whole stacks copies all of its experts at once, and so their biases.
            blocks = next((copy.shape[1] for copy in self._plan.copies if is_whole([copy.stack or ""])), 1)
        if blocks == 1 or len(source) % blocks or size % blocks or len(source) < blocks * _MIN_BLOCK_BYTES:
            return None

        def respond(rows: torch.Tensor) -> torch.Tensor:
            answers = []
            for chunk in rows.split(blocks):
                filled = source.clone().view(blocks, -1)
                filled[: len(chunk)] = chunk
                out = self.run(inputs | {index: filled.view(-1)})[0].tensors[path]
                answers.append(out.view(blocks, -1)[: len(chunk)].clone())
            return torch.cat(answers)

        stack, shape = str(copies[0].stack), (blocks, len(source) // blocks, source.device)
        dtype = self._site.stacks(image)[stack].dtype
        if "scale" not in stack.rpartition(".")[2] or dtype == torch.bfloat16:  # No back end recodes BF16 scales.
            return learn_codes(respond, *shape)
        alphabet = _ALPHABETS.get(dtype)
        return None if alphabet is None else learn_scales(respond, *shape, alphabet)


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
        for index in sources if len(sources) == 1 else ():
            if gather := study.gather(inputs, index, path, len(base.tensors[path]), image):
                gathers[path] = index, gather
    taped = [path for path, sources in dependencies.items() if sources and path not in gathers]
    tape_inputs = frozenset(index for path in taped for index in dependencies[path])
    result, recorder = study.run(inputs, lambda copies: Recorder({index: copies[index] for index in tape_inputs}))
    numbers = {path: recorder.numbers.get(address(result.tensors[path])) for path in taped}
    if len(recorder.tape.steps) > _MAX_TAPE or None in numbers.values():
        return None
    constants = {path: base.tensors[path] for path, sources in dependencies.items() if not sources}
    return Shortcut(gathers, constants, recorder.tape, tape_inputs, numbers)
