"""A model's NVFP4 activation scales: what observers have seen, and what is in use.

All experts of a layer, and all matrices that an engine fuses, have one scale. SGLang's back ends variously take the
largest over experts, each expert's own, or the smallest over fused matrices, and with equal values these agree.

Scales are powers of two. Reciprocals are then exact, a rounded activation is exact in BF16, and a new scale changes
only the blocks that were saturated or subnormal under the old one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from qrefit import _kernels
from qrefit._qat.handles import Handled
from qrefit._weights.scales import MAX_EXPONENT, OWNER, STATE_KEY, Exponents, ScaleState, remember_owner, scale_of

_LARGEST_VALUE = 448 * 6


def in_backward() -> bool:
    """Whether a forward pass that runs now is gradient checkpointing's repetition of an earlier one."""
    return torch._C._current_graph_task_id() != -1


class Site(Handled):
    """One input with a static scale, and the names of the entries that multiply it.

    Its tensors are no buffers: casts, `to_empty` and DDP's broadcast would all overwrite those.
    """

    def __init__(self, names: Sequence[str], exponent: int | None = None, noted: int | None = None) -> None:
        super().__init__()
        self.names = tuple(names)
        self.exponent = exponent
        self.noted = noted  # An exponent that was observed elsewhere: on another rank, or before a resume.
        self.rounds = True
        self._peaks: dict[torch.device, torch.Tensor] = {}
        self._used: tuple[int | None, torch.Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.names, self.exponent, self.observed())

    def observe(self, x: torch.Tensor) -> torch.Tensor:
        """Notes the largest magnitude in `x`, and returns the scale to round it with."""
        scale, peak = self.prepare(x)
        if peak is not None and x.numel():
            _kernels.measure([_kernels.Job(x.detach().reshape(1, -1, x.shape[-1]))], x.dtype, peak)
        return scale

    def prepare(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The scale to round `x` with, and the value to raise to its largest magnitude, unless the pass is repeated."""
        if self._used is not None and self._used[1].device == x.device:
            if in_backward():
                return self._used[1], None
        else:
            self._used = None
        if self._used is None or self._used[0] != self.exponent:
            with torch.inference_mode(False):
                self._used = self.exponent, x.new_full((), scale_of(self.exponent), dtype=torch.float32)
        if x.device not in self._peaks:
            with torch.inference_mode(False):
                self._peaks[x.device] = x.new_zeros(1, dtype=torch.float32)
        return self._used[1], self._peaks[x.device]

    def peaks(self) -> list[float]:
        return [float(peak) for peak in self._peaks.values()]

    def observed(self) -> int | None:
        """The smallest exponent that saturates nothing seen since `reset`. An overflow says nothing of the scale."""
        needed = [math.ceil(math.log2(peak / _LARGEST_VALUE)) for peak in self.peaks() if 0 < peak < math.inf]
        largest = max(needed if self.noted is None else [*needed, self.noted], default=None)
        return None if largest is None else min(max(largest, -MAX_EXPONENT), MAX_EXPONENT)

    def proposed(self) -> int | None:
        """It falls by at most a half at a time, so that one quiet batch does not make the next one saturate."""
        observed = self.observed()
        return observed if observed is None or self.exponent is None else max(observed, self.exponent - 1)

    def reset(self, noted: int | None = None) -> None:
        self.noted = noted
        self._peaks = {}


class InputScales:
    """All sites of a model, and their place in its state_dict."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = list(sites)
        self.synced = False
        self._hooks: list[Any] = []

    def state(self) -> ScaleState:
        in_use: Exponents = {}
        proposed: Exponents = {}
        for site in self.sites:
            in_use |= dict.fromkeys(site.names, site.exponent)
            proposed |= dict.fromkeys(site.names, site.proposed())
        return ScaleState(in_use, proposed, self.synced)

    def restore(self, state: ScaleState) -> None:
        """A site that `state` does not know starts anew."""
        self.synced = state.synced
        for site in self.sites:
            site.exponent = state.in_use.get(site.names[0])
            site.reset(state.proposed.get(site.names[0]))

    def adopt(self, exponents: Exponents) -> None:
        self.restore(ScaleState(exponents, {}, synced=True))

    def attach(self, model: nn.Module) -> None:
        vars(model)[OWNER] = self
        # A real buffer, since distributed checkpointing looks up every key of a state_dict on the model.
        model.register_buffer(STATE_KEY, self.state().to_tensor().to(next(model.parameters()).device))
        self._hooks = [
            model.register_state_dict_pre_hook(_before_saving),
            model.register_load_state_dict_pre_hook(_before_loading),
        ]

    def detach(self, model: nn.Module) -> None:
        for hook in self._hooks:
            hook.remove()
        delattr(model, STATE_KEY)
        del vars(model)[OWNER]


def _before_saving(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    scales, old = vars(model)[OWNER], model.get_buffer(STATE_KEY)
    with torch.inference_mode(False):
        model._buffers[STATE_KEY] = tensor = scales.state().to_tensor().to("cpu" if old.is_meta else old.device)
    remember_owner(tensor, scales)


def _before_loading(model: nn.Module, tensors: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Weights that come without scales, such as the pretrained ones, load all the same and leave the scales alone."""
    if prefix + STATE_KEY in tensors:
        vars(model)[OWNER].restore(ScaleState.from_tensor(tensors[prefix + STATE_KEY]))
    tensors[prefix + STATE_KEY] = model.get_buffer(STATE_KEY)
