"""Which layers cause a recipe's mismatch without QAT, and the smallest model that stays under a given k3."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from qrefit._manifest import Entry
from qrefit._manifest.choice import unit_of
from qrefit._manifest.overview import bytes_after, bytes_before
from qrefit._mismatch.samples import Sample
from qrefit._mismatch.study import Result, Study
from qrefit._mismatch.trainer import predictions, with_qat
from qrefit._recipe import Recipe

PROBE_TOKENS = 512  # Every layer costs a forward pass over so many sampled tokens.
ATTEMPTS = 4
_SIZE_STEPS = 8192


@dataclass(frozen=True)
class Layer:
    """A module that an engine quantizes whole: a projection, fused ones, or a block's routed experts."""

    name: str
    k3: float  # With this layer alone quantized.
    extra_bytes: int  # What ignoring it costs.


@dataclass(frozen=True)
class Advice:
    """The layers that are best left wide. `result` is the embedded engine's under the recipe with `ignore` added."""

    target: float
    ignore: list[str]
    result: Result
    met: bool


def frontier(layers: Sequence[Layer]) -> list[list[Layer]]:
    """From none to all: for each size that gains anything, the layers to ignore whose k3 add up to the most.

    This is the knapsack problem. It is exact while sizes are multiples of a step, and else rounds them to one.
    """
    sizes = np.array([max(layer.extra_bytes, 1) for layer in layers])
    step = max(np.gcd.reduce(sizes), sizes.sum() / _SIZE_STEPS)
    costs = np.maximum(np.rint(sizes / step), 1).astype(int)
    best = np.zeros(costs.sum() + 1)
    taken = np.zeros((len(layers), len(best)), bool)
    for row, (layer, cost) in enumerate(zip(layers, costs, strict=True)):
        # A layer that measured 0 must still join the last set, which quantizes nothing.
        with_layer = best[:-cost] + max(layer.k3, 1e-12)
        taken[row, cost:] = with_layer > best[cost:]
        best[cost:] = np.maximum(best[cost:], with_layer)
    rooms = np.flatnonzero(np.diff(best, prepend=-1) > 0)
    chosen = np.zeros((len(layers), len(rooms)), bool)
    for row in reversed(range(len(layers))):
        chosen[row] = taken[row, rooms]
        rooms = rooms - chosen[row] * costs[row]
    return [[layers[row] for row in np.flatnonzero(column).tolist()] for column in chosen.T]


class Attribution:
    """Stands QAT in for the engine, so that trying a set of layers costs one forward pass and no sampling."""

    def __init__(self, study: Study, recipe: Recipe, samples: Sequence[Sample]) -> None:
        self._study, self._recipe = study, recipe
        self.units: dict[str, list[Entry]] = {}
        for entry in study.manifest.with_recipe(recipe).entries:
            if entry.format:
                self.units.setdefault(unit_of(entry), []).append(entry)
        stride = -(-sum(len(sample.tokens) for sample in samples) // PROBE_TOKENS)
        # An odd stride keeps clear of the period with which prompts repeat.
        self._samples = samples[:: stride | 1]
        self._reference = {index: logits.clone() for index, logits, _ in predictions(study.trainer, self._samples)}
        self._known: dict[frozenset[str], float] = {frozenset(self.units): 0.0}

    def rank(self, advance: Callable[[], None] = lambda: None) -> list[Layer]:
        """The layers, the most harmful first."""
        layers = []
        for name, entries in self.units.items():
            alone = self._divergence([other for other in self.units if other != name])
            layers.append(Layer(name, alone, bytes_before(entries) - bytes_after(entries)))
            advance()
        return sorted(layers, key=lambda layer: -layer.k3)

    def advise(self, layers: Sequence[Layer], target: float, whole: Result) -> Advice:
        """Layers' effects do not quite add up, so sums only order the candidates. Measurements choose among them."""
        if whole.without_qat.k3 <= target:
            return Advice(target, [], whole, True)
        candidates = [[layer.name for layer in chosen] for chosen in frontier(layers)]
        place, aim = 0, target
        for _ in range(ATTEMPTS):
            place = self._first_under(candidates, aim, place + 1)
            ignore = [name for name in self.units if name in candidates[place]]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The recipe quantizes no layer")
                result = self._study.result(self._study.sample_embedded(self._ignoring(ignore)))
            if result.without_qat.k3 <= target or place == len(candidates) - 1:
                break
            aim = 0.95 * self._divergence(ignore) * target / result.without_qat.k3
        return Advice(target, ignore, result, result.without_qat.k3 <= target)

    def _first_under(self, candidates: list[list[str]], aim: float, low: int) -> int:
        high = len(candidates) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._divergence(candidates[middle]) <= aim else (middle + 1, high)
        return high

    def _ignoring(self, names: Sequence[str]) -> Recipe:
        return replace(self._recipe, ignore=(*self._recipe.ignore, *names))

    def _divergence(self, ignore: Sequence[str]) -> float:
        """KL(quantized || trainer) over the whole vocabulary: what k3 estimates, without the noise of one draw."""
        key = frozenset(ignore)
        if key not in self._known:
            total, model = 0.0, self._study.trainer
            with with_qat(model, self._ignoring(ignore), self._study.scales.get(self._recipe)):
                for index, logits, _ in predictions(model, self._samples):
                    ours, theirs = logits.float().log_softmax(-1), self._reference[index].float().log_softmax(-1)
                    d = (theirs - ours).nan_to_num(0.0)  # A model may give both sides minus infinity.
                    total += (theirs.exp() - ours.exp() * (1 + d)).sum(dtype=torch.float64).item()
            self._known[key] = max(total, 0.0) / sum(len(sample.tokens) for sample in self._samples)
        return self._known[key]
