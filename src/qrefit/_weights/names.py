"""What wrappers add to a tensor's name, and which names cannot stand for a weight."""

import re

from qrefit._errors import QrefitError

# The attributes under which torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})

_PREFIX = re.compile(r"^(?:module\.|base_model\.model\.)+")
_INGREDIENT = re.compile(
    r"(?:^|\.)(?:lora_(?:A|B|E|embedding_[AB]|magnitude_vector)|modules_to_save|original_module|token_adapter"
    r"|parametrizations|weight_(?:g|v|orig))(?:\.|$)"
)


def refuse_ingredient(name: str) -> None:
    """Raises if `name` is part of an adapter or a parametrization, which only its module can turn into a weight."""
    if _INGREDIENT.search(name):
        raise QrefitError(
            f"{name} belongs to an adapter or a parametrization. Names alone do not say how it combines with its "
            "weight (the scaling, which adapters are active). Pass the module itself, not its state_dict() or "
            "named_parameters(): qrefit merges it on the way and leaves the model as it is."
        )


def unwrap_name(name: str) -> str:
    """`name` without what DDP, torch.compile, FSDP, activation checkpointing and PEFT add to it.

    Raises `QrefitError` for an adapter's own tensors: to drop them would send the base weights in silence.
    """
    refuse_ingredient(name)
    return _PREFIX.sub("", ".".join(part for part in name.split(".") if part not in WRAPPED and part != "base_layer"))
