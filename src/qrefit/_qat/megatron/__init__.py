"""QAT for Megatron-Core models, by the checkpoint's names and with the blocks of its unsharded matrices."""

from qrefit._qat.megatron.internals import is_megatron
from qrefit._qat.megatron.switch import disable, enable

__all__ = ["disable", "enable", "is_megatron"]
