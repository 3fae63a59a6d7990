"""Measures engines against one trainer, on one set of prompts."""

import gc
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from qrefit._connect import connect
from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._manifest.choice import summary
from qrefit._manifest.overview import bytes_after
from qrefit._mismatch.embedded import sample_embedded
from qrefit._mismatch.encoding import encode, stop_tokens, text_config
from qrefit._mismatch.prompts import OPENINGS, Prompt
from qrefit._mismatch.samples import Sample, Sampling
from qrefit._mismatch.server import sample_server
from qrefit._mismatch.statistics import Mismatch, compare
from qrefit._mismatch.trainer import load_trainer, score, with_qat
from qrefit._qat import calibrate, disable_qat
from qrefit._recipe import Recipe
from qrefit._recipe.activations import SETTINGS, TOKEN_SCALES
from qrefit._weights import Checkpoint
from qrefit._weights.scales import OWNER, ScaleState, is_state
from qrefit.engines._embedded.engine import EmbeddedEngine, _usable

EMBEDDED = "embedded"
CALIBRATION_TOKENS = 2048


@dataclass(frozen=True)
class Rollout:
    """What one engine sampled. The recipe is the one that QAT needs to match it."""

    engine: str
    recipe: Recipe
    samples: list[Sample]


@dataclass(frozen=True)
class Result:
    """One engine's mismatch. Where nothing is quantized there is no QAT, and the result is a floor."""

    engine: str
    recipe: Recipe
    name: str
    weight_bytes: int
    without_qat: Mismatch
    with_qat: Mismatch | None


class Study:
    """A model and its prompts. The trainer is loaded when it is first needed."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        prompts: Sequence[Prompt] | None,
        *,
        sequences: int,
        max_tokens: int,
        batch_size: int = 64,
        seed: int = 0,
        raw: bool = False,
        device: str | None = None,
    ) -> None:
        self.device, self.checkpoint = _usable(device), Checkpoint(model)
        if self.checkpoint.config.get("quantization_config"):
            raise QrefitError(f"{model} is quantized already. Give the full-precision checkpoint, the trainer's.")
        self.manifest = Manifest.resolve(self.checkpoint.config, Recipe())
        if prompts is None:
            prompts, raw = [Prompt(text, "A built-in prompt") for text in OPENINGS], True
        # Files are often sorted by topic or difficulty, so a long one is sampled evenly and not from its head.
        count = len(prompts)
        chosen = [prompts[n * count // sequences if count > sequences else n % count] for n in range(sequences)]
        encoded = encode(self.checkpoint, chosen, max_tokens, raw=raw)
        self.sampling = Sampling(encoded, max_tokens, stop_tokens(self.checkpoint), batch_size, seed)
        self._texts: list[list[int]] = []  # The first rollout's, to calibrate on.
        self.scales: dict[Recipe, ScaleState] = {}  # The NVFP4 activation scales that each recipe's engine got.

    @cached_property
    def trainer(self) -> Any:
        gc.collect()
        return load_trainer(self.checkpoint, self.manifest, self.device)

    def usual_recipes(self) -> list[Recipe]:
        """The FP8 formats everywhere, and the FP4 formats on the experts if there are any."""
        routed = any(entry.role == "expert" for entry in self.manifest.entries)
        recipes = [Recipe(format, format if routed else None) for format in ("fp8", "mxfp8")]
        for format in ("mxfp4", "nvfp4"):
            recipe = Recipe(moe=format) if routed else Recipe(format)
            recipes += [recipe, replace(recipe, activations=False)]
        return recipes

    def quantizes(self, recipe: Recipe) -> bool:
        return any(entry.format for entry in self.manifest.with_recipe(recipe).entries)

    def sample_embedded(self, recipe: Recipe) -> Rollout:
        gc.collect()  # The previous engine's weights are held by reference cycles.
        engine = EmbeddedEngine(self.checkpoint.folder, recipe, device=self.device)
        if self.calibrate(recipe):
            with connect(engine, on_failure="block") as link:
                link.sync(self.trainer)
        return Rollout(EMBEDDED, recipe, sample_embedded(engine, self.sampling))

    def prepare_server(self, url: str, api_key: str | None = None, *, sync: bool = False) -> Recipe:
        """Makes sure that the server holds this model's weights, and gives the recipe that its kernels follow."""
        with connect(url, api_key=api_key) as link:
            recipe, served = link.recipe, link._manifest
            if lines := self.manifest.with_recipe(served.recipe).differences(served):
                raise QrefitError(f"{url} (there) serves another model than MODEL (here): {'; '.join(lines)}.")
            formats = {entry.format for entry in served.entries if entry.format}
            if formats and formats <= link._replicas[0].weight_only:
                recipe = replace(recipe, activations=False)
            if sync:
                link.sync(self.trainer if self.calibrate(recipe) else self.checkpoint)
            elif differing := link.verify(self.checkpoint):
                what = "weights or activation scales" if self._has_static_scales(recipe) else "weights"
                raise QrefitError(
                    f"{url} serves other {what} than MODEL's, in {summary(differing, 3)}. Nothing was changed. "
                    "Give the checkpoint that it serves, or add --sync to replace its weights."
                )
            elif saved := [name for name in self.checkpoint if is_state(name)]:
                self.scales[recipe] = ScaleState.from_tensor(self.checkpoint[saved[0]])
            elif self._has_static_scales(recipe):
                warnings.warn(f"{url} has NVFP4's default activation scales. --sync calibrates them.", stacklevel=2)
        return recipe

    def sample_server(self, url: str, recipe: Recipe, api_key: str | None = None) -> Rollout:
        layers = text_config(self.checkpoint)["num_hidden_layers"]
        return Rollout(url, recipe, sample_server(url, api_key, self.sampling, layers))

    def result(self, rollout: Rollout) -> Result:
        """Scores a rollout with the trainer."""
        recipe, samples = rollout.recipe, rollout.samples
        entries = self.manifest.with_recipe(recipe).entries
        self._texts = self._texts or [sample.prompt + sample.tokens for sample in samples]
        plain, matched = compare(score(self.trainer, samples), samples), None
        if any(entry.format for entry in entries):
            with with_qat(self.trainer, recipe, self.scales.get(recipe)):
                matched = compare(score(self.trainer, samples), samples)
        formats = {entry.role: entry.format for entry in entries if entry.format}
        name = _name(recipe, formats) if formats else _dtype_name(self.trainer.dtype)
        return Result(rollout.engine, recipe, name, bytes_after(entries), plain, matched)

    def calibrate(self, recipe: Recipe) -> bool:
        """Gives the trainer NVFP4's activation scales, if the recipe has any."""
        if not self._has_static_scales(recipe):
            return False
        texts = self._texts or self.sampling.prompts
        width = min(max(map(len, texts)), CALIBRATION_TOKENS)
        # Short rows repeat themselves, since the observers would take padding for text.
        rows = [(text * -(-width // len(text)))[:width] for text in texts]
        disable_qat(self.trainer)  # Drops another recipe's scales.
        calibrate(self.trainer, recipe, [rows[:: -(-len(rows) * width // CALIBRATION_TOKENS)]])
        self.scales[recipe] = vars(self.trainer)[OWNER].state()
        return True

    def _has_static_scales(self, recipe: Recipe) -> bool:
        entries = self.manifest.with_recipe(recipe).entries
        return any(entry.has_static_input for entry in entries)


def _dtype_name(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype, "fp32")


def _name(recipe: Recipe, formats: dict[Any, str]) -> str:
    linear, experts = formats.get("linear"), formats.get("expert")
    words = [linear or "", f"{experts} experts" if experts and experts != linear else ""]
    words += ["token scales" if TOKEN_SCALES in map(recipe._rounding, SETTINGS) else ""]
    words += ["" if recipe.activations else "weight-only", f"{len(recipe.ignore)} ignored" if recipe.ignore else ""]
    return ", ".join(filter(None, words))
