"""Measures NVFP4's activation scales on sample batches."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError, RecipeError
from qrefit._formats import FORMATS
from qrefit._qat.scales import InputScales
from qrefit._qat.switch import enable_qat, transformers_model
from qrefit._recipe import Recipe
from qrefit._weights.scales import OWNER, QAT, Exponents, ScaleState, largest_over_ranks, sharding_groups
from qrefit._weights.tensors import require_runnable

_EXPECTED = "token ids of shape [batch, length], or a mapping of the model's arguments"


def calibrate(model: nn.Module, recipe: Recipe, batches: Iterable[Any], *, group: Any = None) -> None:
    """Sets the model's NVFP4 activation scales from `batches`. `sync`, `save` and `export` then send them.

    It needs no QAT and leaves none behind, and does nothing for a recipe without NVFP4 activations. A model under QAT
    that has been synced goes on with its engine's scales until the next sync.

    Args:
        model: A transformers model in any wrappers.
        recipe: The engine's recipe.
        batches: Each is token ids of shape `[batch, length]`, or a mapping of the model's arguments.
        group: The ranks whose observations are combined, all of which must call. By default, those of FSDP or DDP.

    Raises:
        RecipeError: The recipe does not suit the model, or is not the one that its QAT has.
        QrefitError: There is no batch, or an activation is not finite. The scales stay as they were.
    """
    inner = transformers_model(model, recipe)
    qat, before = vars(inner).get(QAT), vars(inner).get(OWNER)
    if qat is not None and qat.recipe != recipe._with_activations(qat.recipe.activations):
        raise RecipeError(f"The model has QAT under {qat.recipe}. Calibrate with that recipe, or call disable_qat.")
    if not recipe.activations or not any(name and FORMATS[name].has_global for name in (recipe.linear, recipe.moe)):
        return
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise QrefitError(f"batches is a {type(batches).__name__}. Pass a list of batches, each {_EXPECTED}.")
    require_runnable(model)
    # Before the forward pass, after which FSDP leaves some parameters whole.
    groups = [group] if group is not None else _groups(model)
    if qat is None:
        enable_qat(model, recipe)
    scales = vars(inner).get(OWNER)
    try:
        if scales is not None:
            measured = largest_over_ranks(_measure(model, scales, batches), groups)
            if qat is not None and scales.synced:
                scales.restore(ScaleState(scales.state().in_use, measured, synced=True))
            else:
                scales.restore(ScaleState(measured, measured, synced=False))
    except BaseException:
        if qat is None and scales is not None:
            scales.detach(inner)
            if before is not None:
                before.attach(inner)
        raise
    finally:
        if qat is None:
            vars(inner)[QAT].remove(inner)


def _groups(model: nn.Module) -> list[Any]:
    parallel = [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    return [parallel[0].process_group] if parallel else sharding_groups(model.parameters())


def _measure(model: nn.Module, scales: InputScales, batches: Iterable[Any]) -> Exponents:
    """Weights are rounded, as the engine's are. NVFP4 inputs are not: a wrong scale would distort the later ones."""
    state, modes = scales.state(), {module: module.training for module in model.modules()}
    inner = transformers_model(model, Recipe())
    try:
        model.eval()
        for site in scales.sites:
            site.reset()
            site.rounds = False
        count = 0
        with torch.no_grad():
            for batch in batches:
                model(**{"use_cache": False, **_arguments(batch, inner)})
                count += 1
        if not count:
            raise QrefitError(f"There is nothing to calibrate on. Pass at least one batch: {_EXPECTED}.")
        for site in scales.sites:
            if not all(map(math.isfinite, site.peaks())):
                raise QrefitError(f"The input of {site.names[0]} holds NaN or infinity. Check the weights and batches.")
        return {name: exponent for site in scales.sites for exponent in [site.observed()] for name in site.names}
    finally:
        scales.restore(state)
        for site in scales.sites:
            site.rounds = True
        for module, training in modes.items():
            module.training = training


def _arguments(batch: Any, model: Any) -> dict[str, Any]:
    arguments = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    try:
        for key in arguments.keys() & {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}:
            if arguments[key] is not None:
                arguments[key] = torch.atleast_2d(torch.as_tensor(arguments[key]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise QrefitError(f"A batch must be {_EXPECTED} ({error}). Tokenize text first.") from error
    if (ids := arguments.get("input_ids")) is not None:
        if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise QrefitError(f"A batch must be {_EXPECTED}, and one is {ids.dtype} {list(ids.shape)}.")
        if not 0 <= ids.min() <= ids.max() < (size := model.get_input_embeddings().weight.shape[0]):
            raise QrefitError(f"A batch has tokens outside the model's 0 to {size - 1}. Use the model's own tokenizer.")
        arguments["input_ids"] = ids.long()
    return {key: each.to(model.device) if isinstance(each, torch.Tensor) else each for key, each in arguments.items()}
