"""Makes a trainer's model compute as a right engine would, for the length of a block."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._manifest import Manifest
from qrefit._manifest.choice import summary
from qrefit._qat.adapters import BYPASSED, Bypass
from qrefit._qat.coverage import _modules, cover
from qrefit._qat.layers import QuantizedForward
from qrefit._qat.scales import InputScales
from qrefit._qat.switch import _check_unpatched, _slot
from qrefit._quantize import fake_quantize
from qrefit._weights.derived import is_sharded
from qrefit._weights.scales import OWNER


class Reference:
    """The model with the engine's weights, through QAT's layers. Its parameters are never written.

    A layer that QAT cannot run, such as one under tensor parallelism, stays as it is. `rounding` then adds noise of
    the size of its format's error, which makes the check less sharp, and `warn` says so.
    """

    def __init__(
        self, model: nn.Module, manifest: Manifest, weight_only: Collection[str], *, merges: bool = True
    ) -> None:
        self._model, self._manifest, self._weight_only, self._merges = model, manifest, weight_only, merges
        self._generators: dict[torch.device, torch.Generator] = {}
        self._noisy = False
        self._estimated: dict[str, str] = {}  # Why, for each such layer.
        self._precision = max(torch.finfo(e.dtype).eps for e in manifest.entries if e.dtype.is_floating_point)

    @contextmanager
    def plain(self) -> Iterator[None]:
        """Quantized weights, and nothing else: what the engine would compute if it never rounded an activation."""
        with self._layers(weight_only=FORMATS):
            yield

    @contextmanager
    def rounding(self) -> Iterator[None]:
        """A stand-in for an engine. It rounds what its kernels do, and every result's last bit may differ."""
        self._noisy, self._generators = True, {}
        try:
            with self._layers(self._weight_only), ExitStack() as hooks:
                for module in self._model.modules():
                    if not module._modules.keys() - {"act_fn"}:
                        hooks.enter_context(module.register_forward_hook(self._jitter))
                yield
        finally:
            self._noisy = False

    def warn(self) -> None:
        if self._estimated:
            warnings.warn(
                f"The check cannot give {summary(self._estimated, 3)} the engine's weights, so it allows for all of "
                f"their rounding, and sees only larger faults. {next(iter(self._estimated.values()))}",
                stacklevel=4,
            )

    @contextmanager
    def _layers(self, weight_only: Collection[str]) -> Iterator[None]:
        with ExitStack() as undo:
            try:
                forwards, sites = cover(self._model, self._manifest, weight_only, merges=self._merges)
                for module, _ in forwards:
                    _check_unpatched(module)
            except QrefitError as error:
                forwards, sites = [], []
                for path, module, format in self._quantized_modules():
                    self._estimated[path] = str(error)
                    undo.enter_context(module.register_forward_hook(partial(self._blur, format)))
            if OWNER in vars(self._model):
                InputScales(sites).restore(vars(self._model)[OWNER].state())
            for module, stand_in in forwards:
                if isinstance(stand_in, Bypass):
                    undo.enter_context(replaced(module, BYPASSED, True))
                    undo.enter_context(replaced(module, _slot(module), partial(self._adapted, stand_in)))
                else:
                    undo.enter_context(replaced(module, _slot(module), partial(self._quantized, stand_in)))
            yield

    def _quantized_modules(self) -> Iterator[tuple[str, nn.Module, str]]:
        entries, formats = self._manifest.entries, {}
        for name in (*self._manifest.sources, *self._manifest.in_memory.rearranged):
            if (pieces := self._manifest.held_in(name)[0]) and (format := entries[pieces[0].entry].format):
                formats[name.rpartition(".")[0]] = format
        for path, _, _, module in _modules(self._model, ""):
            if path in formats:
                yield path, module, formats[path]

    def _quantized(self, stand_in: QuantizedForward, *args: Any, **kwargs: Any) -> Any:
        weights = list(stand_in.weights.values())
        if not any(_is_split(each.module) for weight in weights for each in _partners(weight)):
            return stand_in.forward(*args, **kwargs)
        self._estimated[weights[0].name] = "They, or the matrices fused with them, are sharded while they run."
        module = stand_in.module
        return self._blur(weights[0].format, module, args, type(module).forward(module, *args, **kwargs))

    def _adapted(self, stand_in: Bypass, *args: Any, **kwargs: Any) -> Any:
        layer = stand_in.layer
        return type(layer).forward(layer, *args, **kwargs) if _is_split(layer) else stand_in.forward(*args, **kwargs)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(0)
        return torch.randn(like.shape, generator=self._generators[like.device], device=like.device)

    def _jitter(self, module: nn.Module, args: Any, output: Any) -> Any:
        """Kernels add in other orders, and round in other places, than transformers does."""
        if not isinstance(output, torch.Tensor) or not output.is_floating_point() or is_sharded(output):
            return output
        precision = max(self._precision, torch.finfo(output.dtype).eps)  # A BF16 trainer may have a float16 engine.
        return (output * (1 + self._noise(output) * (precision / 2))).to(output.dtype)

    def _blur(self, format: str, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._noisy or not isinstance(output, torch.Tensor):
            return output
        local = output.to_local() if is_sharded(output) else output  # type: ignore[attr-defined]
        # Weights and inputs are both rounded, and a stack of experts has three matrices in a row.
        roundings = 6 if hasattr(module, "has_gate") else 2
        size = local.float().square().mean(-1, keepdim=True).mul(roundings).sqrt() * _relative_error(format)
        local += (self._noise(local) * size).to(local.dtype)
        return output


def _is_split(module: nn.Module) -> bool:
    return any(map(is_sharded, module.parameters()))


def _partners(weight: Any) -> list[Any]:
    """The weights that must be whole to round this one."""
    return list(weight.fusion.weights) if FORMATS[weight.format].has_global else [weight]


@cache
def _relative_error(format: str) -> float:
    values = torch.randn(128, 128, generator=torch.Generator().manual_seed(0), device="cpu")
    return float((fake_quantize(values, format) - values).norm() / values.norm())


@contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Sets a plain attribute for the length of a block."""
    absent = object()
    before, vars(module)[name] = vars(module).get(name, absent), value
    try:
        yield
    finally:
        vars(module)[name] = before
        if before is absent:
            del vars(module)[name]
