"""What a trainer gives to a check: its model, and the prompts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._transaction.scores import MAX_PROMPTS, MAX_TOKENS
from qrefit._weights import model_of
from qrefit._weights.derived import is_sharded
from qrefit._weights.scales import OWNER
from qrefit._weights.tensors import require_runnable

PROMPTS, PROMPT_LENGTH = 8, 16


class Subject:
    """A trainer's model, ready to be run. With `collective`, all the ranks that share it run it together."""

    def __init__(self, model: Any, input_ids: Any, *, collective: bool) -> None:
        self.inner = model_of(model)
        if self.inner is None or self.inner.get_output_embeddings() is None:
            raise QrefitError(
                f"check runs the model, and a {type(model).__name__} holds no transformers model with a head. Pass the "
                "whole model, in any wrappers. For other trainers, save a checkpoint and run `qrefit check`."
            )
        if not collective and any(is_sharded(each) and each.device_mesh.size() > 1 for each in model.parameters()):
            raise QrefitError(
                "This model is sharded, so all its ranks must run it. Give connect their process group, and call "
                "check on each of them."
            )
        require_runnable(model)
        self.before_pass: Callable[[], None] = lambda: None
        self.lora: str | None = None  # The name under which engines serve its adapter, if that is not merged.
        self._outer = _without_replication(model)
        embedding = self.inner.get_input_embeddings()
        self.vocabulary: int = getattr(embedding, "num_embeddings", None) or embedding.weight.shape[0]
        self.prompts = _random_prompts(self.vocabulary) if input_ids is None else _prompts(input_ids, self.vocabulary)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """One forward pass. Call it within `borrowed`."""
        self.before_pass()
        logits = self._outer(input_ids=ids.to(self._device()), use_cache=False).logits
        return logits.full_tensor() if is_sharded(logits) else logits

    def _device(self) -> torch.device:
        """Under FSDP's offloading, the parameters rest on the host and the mesh says where they run."""
        first: Any = next(self.inner.get_input_embeddings().parameters(), None)
        if first is None:  # FullyShardedDataParallel has flattened it.
            first = next(self._outer.parameters())
        return torch.device(first.device_mesh.device_type) if is_sharded(first) else first.device

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Evaluation mode for the length of a block. What its forward passes leave in the model is then undone."""
        modes = {module: module.training for module in self._outer.modules()}
        scales = vars(self.inner).get(OWNER)
        observed = None if scales is None else scales.state()
        resting = [module for module in modes if _rests_sharded(module)]
        try:
            self._outer.eval()
            # Compiled code would not see the layers that a check replaces, or would be compiled again for them.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module in resting:
                module.reshard()  # type: ignore[operator]  # FSDP keeps its root gathered until a backward pass.
            if scales is not None:
                scales.restore(observed)
            for module, training in modes.items():
                module.training = training


def _without_replication(model: nn.Module) -> nn.Module:
    """DDP's forward pass is a collective, though each rank has the whole model."""
    replicating = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(model, replicating) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def _rests_sharded(module: nn.Module) -> bool:
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return fsdp is not None and isinstance(module, fsdp) and all(map(is_sharded, module.parameters()))


def _random_prompts(vocabulary: int) -> list[list[int]]:
    """Always the same ones. Special and untrained tokens lie at the ends of a vocabulary, so those are left out."""
    low, high, generator = vocabulary // 16, vocabulary * 3 // 4, torch.Generator().manual_seed(0)
    return torch.randint(low, high, (PROMPTS, PROMPT_LENGTH), generator=generator, device="cpu").tolist()


def _prompts(input_ids: Any, vocabulary: int) -> list[list[int]]:
    """Too few prompts are repeated: the engine continues each in another way, and the verdict needs many tokens."""
    wanted = "input_ids must be token ids: one sequence, or several of any lengths"
    try:
        single = torch.as_tensor(input_ids[0]).ndim == 0
        rows = [input_ids] if single else input_ids[: MAX_PROMPTS + 1]
        rows = [torch.as_tensor(row) for row in rows]
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise QrefitError(f"{wanted} ({error}). Tokenize text first.") from error
    for row in rows:
        if row.ndim != 1 or not len(row) or row.is_floating_point() or row.is_complex() or row.dtype == torch.bool:
            raise QrefitError(f"{wanted}, and one is {row.dtype} {list(row.shape)}.")
        if not 0 <= row.min() <= row.max() < vocabulary:
            raise QrefitError(f"input_ids has tokens outside the model's 0 to {vocabulary - 1}. Use its own tokenizer.")
    total = sum(map(len, rows))
    if len(rows) > MAX_PROMPTS or total > MAX_TOKENS:
        raise QrefitError(
            f"A check takes at most {MAX_PROMPTS} sequences and {MAX_TOKENS:,} tokens in all. Give fewer."
        )
    return [row.tolist() for row in rows] * min(-(-PROMPTS // len(rows)), MAX_TOKENS // total)
