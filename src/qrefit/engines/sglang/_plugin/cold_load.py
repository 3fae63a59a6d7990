"""SGLang's own cold load, with the blank state recorded first, and a BF16 checkpoint quantized on its way in."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from qrefit._dialects import SGLangDialect, members
from qrefit._dialects.dialect import whole_runs
from qrefit._dialects.gpt_oss import own_dialect
from qrefit._errors import RecipeError
from qrefit._receiver import Blank, probe_parts
from qrefit._sender import quantized_runs
from qrefit._weights import Checkpoint
from qrefit._weights.stored_scales import StoredScales
from qrefit._weights.widened import open_source
from qrefit.engines._respell import respelled
from qrefit.engines.sglang._configuration import served_manifest
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.mending import clear_global_scales, scale_aliases
from qrefit.engines.sglang._settings import Settings
from qrefit.engines.sglang._target import is_old

Named = Iterable[tuple[str, torch.Tensor]]

_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors", "pt", "dummy")


def from_disk(load_config: Any) -> Any:
    """A `LoadConfig` under which files are read, even if the model starts on dummy weights."""
    is_dummy = getattr(load_config.load_format, "value", load_config.load_format) == "dummy"
    return replace(load_config, load_format="auto") if is_dummy else load_config


def _closing(tensors: Named, stack: ExitStack) -> Named:
    with stack:
        yield from tensors


class ColdLoad:
    """One rank's start-up."""

    def __init__(self, settings: Settings, model_config: Any) -> None:
        self._settings = settings
        self.manifest = served_manifest(
            model_config.model_path, model_config.model_override_args, settings.recipe, model_config.revision
        )
        if self.manifest.digest != settings.digest:
            raise RecipeError(
                f"The engine finds other tensors in {model_config.model_path} than launch_args did. "
                "Give both the same model, and the same versions of qrefit and transformers."
            )
        dialect = SGLangDialect(mxfp8_as_fp8=settings.mxfp8_as_fp8)
        self.dialect = own_dialect(self.manifest) or dialect.for_formats(self.manifest)
        self.blank: Blank | None = None
        self.scales = StoredScales(self.manifest)

    def loader(self, load_config: Any) -> Any:
        """SGLang's default loader, also for dummy weights: its own dummy loader fills tensors that no sync sends."""
        load_format = getattr(load_config.load_format, "value", load_config.load_format)
        if load_format not in _LOAD_FORMATS:
            raise RecipeError(f"qrefit cannot refit after load_format={load_format!r}. Use 'auto' or 'dummy'.")
        dummy, entries = load_format == "dummy", self.manifest.entries
        loader = internals.default_loader()(from_disk(load_config))
        stock_weights = loader._get_all_weights

        def weights(model_config: Any, model: torch.nn.Module) -> Named:
            if any(map(internals.shuffles_gate_rows, model.modules())):
                raise RecipeError(
                    "Beside FP8 layers, SGLang's Marlin would mix up the gate and up rows of this model's MXFP4 "
                    "experts. Use linear=None."
                )
            if is_old(internals.version()):
                clear_global_scales(model)
            self.blank = Blank(model)
            # A loader lists the parameters before it asks for the first tensor.
            aliases = ExitStack()
            aliases.enter_context(scale_aliases(model))
            return _closing(tensors(model_config, model), aliases)

        def tensors(model_config: Any, model: torch.nn.Module) -> Named:
            # Frozen tensors never come with a sync, so a model that has any is read from disk even as a dummy.
            if dummy and not any(entry.frozen for entry in entries):
                self.scales.read_if_on_disk(model_config.model_path)
                return self._dummy(next(model.parameters()).device)
            if self._settings.prequantized:
                return self.scales.watch(respelled(stock_weights(model_config, model), self.manifest, self.dialect))
            if not any(entry.format for entry in entries):
                return stock_weights(model_config, model)
            return self.scales.watch(self._quantized(open_source(internals.checkpoint_folder(loader, model_config))))

        loader._get_all_weights = weights
        return loader

    def _quantized(self, checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
        for entry, first, parts in whole_runs(quantized_runs(self.manifest, checkpoint), self.dialect):
            # Copies, since some loaders keep a tensor until its partner comes, or hand it to a thread.
            yield from members(self.dialect.spell(entry, {name: part.clone() for name, part in parts.items()}), first)

    def _dummy(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        for entry in self.manifest.entries:
            stacks = self.dialect.spell(entry, probe_parts(replace(entry, count=1), device))
            yield from members({name: one.expand(entry.count, *one.shape[1:]) for name, one in stacks.items()})
