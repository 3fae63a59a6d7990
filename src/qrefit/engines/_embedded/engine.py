"""The embedded engine's public face, and its cold load."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from qrefit._dialects import members
from qrefit._errors import QrefitError, RecipeError
from qrefit._manifest import Manifest
from qrefit._receiver import Blank, Receiver
from qrefit._recipe import Recipe
from qrefit._sender import quantized_runs
from qrefit._transaction import LocalEngine
from qrefit._weights import Checkpoint
from qrefit._weights.stored_scales import StoredScales
from qrefit.engines._embedded.loader import EmbeddedDialect, Loader
from qrefit.engines._embedded.saved import saved_runs
from qrefit.engines._embedded.scoring import score


class EmbeddedEngine:
    """A rollout engine in this process, for trying and testing without a server. `connect` refits it.

    Args:
        model_id_or_folder: A full-precision checkpoint, which is quantized as it is read, or one that `save` wrote.
        recipe: Which layers are quantized. `None` leaves all in full precision.
        device: By default the current CUDA device if there is one, else the CPU.
    """

    def __init__(
        self,
        model_id_or_folder: str | os.PathLike[str],
        recipe: Recipe | None,
        *,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not isinstance(recipe, Recipe | None):
            raise RecipeError(f"The recipe is a {type(recipe).__name__}. Pass a qrefit.Recipe, or Recipe.load(path).")
        self._device = _usable(device)
        checkpoint = Checkpoint(model_id_or_folder)
        self._manifest = manifest = Manifest.resolve(checkpoint.folder, recipe or Recipe(), config=checkpoint.config)
        if not any(entry.format for entry in manifest.entries):
            manifest.recipe._warn_unused(stacklevel=2)
        read = saved_runs if checkpoint.config.get("quantization_config") else quantized_runs
        dialect, scales = EmbeddedDialect(), StoredScales(manifest)
        scales.read(checkpoint)
        with torch.inference_mode(False), torch.no_grad():
            loader = Loader(manifest, self._device)
            blank = Blank(loader.model)
            for entry, first, parts in read(manifest, checkpoint):
                loader.load(members(dialect.spell(entry, parts), first))
            for module in loader.model.modules():
                loader.post_process(module)
        self._model = loader.model
        if settings := checkpoint.generation_config:
            try:
                self._model.generation_config = type(self._model.generation_config).from_dict(settings)
            except (ValueError, TypeError) as error:
                raise QrefitError(f"Cannot use generation_config.json ({error}). Repair or remove it.") from error
        if (head := self._model.get_output_embeddings()) is not None:
            # Given the last positions as a strided view, PyTorch copies the head's weight once for each sequence.
            head.register_forward_pre_hook(lambda _, args: (args[0].contiguous(), *args[1:]))
        self._receiver = Receiver(loader, blank, manifest, dialect, scales)
        # No cache outlives a request, so there is nothing to flush.
        self._qrefit = LocalEngine(self._receiver, flush=lambda: None)
        # Weakly, so that the weights are freed as soon as the engine is dropped.
        self._qrefit.scorer = partial(score, weakref.proxy(self))
        self._model.register_forward_pre_hook(lambda *_, local=self._qrefit: local.between_steps())

    @property
    def version(self) -> int | None:
        """The version of the weights: 0 after loading, then that of the last good sync. None while blocked."""
        return self._qrefit.version

    def live_tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor that a forward pass reads, by name. These are the live storage, not copies."""
        return self._receiver.live_tensors()

    def logprobs(self, input_ids: Any, attention_mask: Any = None) -> torch.Tensor:
        """The log-probability of each token after the first: `[batch, length - 1]` float32, on the engine's device.

        `attention_mask` is 0 for padding, on either side. The values at padding mean nothing.
        """
        ids, mask = self._inputs(input_ids, attention_mask)
        padding = {} if mask is None else {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        with self._request():
            logits = self._model(input_ids=ids, use_cache=False, **padding).logits
        # Row by row, since a float32 copy of all the logits can outweigh the model.
        rows = zip(logits[:, :-1], ids[:, 1:, None], strict=True)
        return torch.stack([row.float().log_softmax(-1).gather(-1, tokens)[:, 0] for row, tokens in rows])

    def generate(self, input_ids: Any, attention_mask: Any = None, **options: Any) -> Any:
        """transformers' `generate`, with its options and its result: by default, prompts and new tokens together."""
        ids, mask = self._inputs(input_ids, attention_mask)
        mask = torch.ones_like(ids) if mask is None else mask
        with self._request():
            try:
                return self._model.generate(ids, attention_mask=mask, **options)
            except ValueError as error:
                raise QrefitError(f"Cannot generate: {error}") from error
            finally:
                # Multimodal models keep the last request's position offsets, which would pass for a live tensor.
                if hasattr(self._model.base_model, "rope_deltas"):
                    self._model.base_model.rope_deltas = None

    @contextmanager
    def _request(self) -> Iterator[None]:
        # A trainer's autocast must not change the engine's arithmetic.
        with self._qrefit.request(), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield

    def _inputs(self, input_ids: Any, attention_mask: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        ids = _integers(input_ids, "input_ids")
        size = self._model.get_input_embeddings().weight.shape[0]
        if (outside := ids[(ids < 0) | (ids >= size)]).numel():
            raise QrefitError(
                f"input_ids holds {int(outside[0])}, and the model's tokens are 0 to {size - 1}. Use its own tokenizer."
            )
        if attention_mask is None:
            return ids.to(self._device), None
        mask = _integers(attention_mask, "attention_mask")
        if mask.shape != ids.shape or ((mask != 0) & (mask != 1)).any():
            raise QrefitError(f"attention_mask must have the shape of input_ids, {list(ids.shape)}, and hold 0 or 1.")
        return ids.to(self._device), mask.to(self._device)


def _integers(values: Any, name: str) -> torch.Tensor:
    wanted = f"{name} must be integers of shape [batch, length]"
    try:
        tensor = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise QrefitError(f"{wanted} ({error}). Tokenize text first, and pad the rows to one length.") from error
    if tensor.ndim != 2 or not tensor.numel() or tensor.is_floating_point() or tensor.is_complex():
        raise QrefitError(f"{wanted}, with at least one token. It is {tensor.dtype} {list(tensor.shape)}.")
    return tensor.long()


def _usable(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        if torch.device(device).type not in ("cpu", "cuda"):
            raise ValueError("it is neither the CPU nor a CUDA device")
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise QrefitError(f"The engine cannot use the device {device!r}: {reason}. Try device='cpu'.") from error
