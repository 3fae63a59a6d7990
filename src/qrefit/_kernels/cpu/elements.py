"""Loading, rounding and storing vectors of values, with exactly the definition's bits.

Magnitudes are compared by their bits as integers, which also puts infinity and NaN above every finite value.
"""

import torch

from qrefit._formats.elements import E4M3, Element
from qrefit._formats.int4 import INTEGER, ZERO
from qrefit._kernels.cpu.vectors import F16, F32, I8, I16, I32, Value

INFINITY = 0x7F800000
NAN = 0x7FC00000
SIGN = -0x80000000
# Added to this, a value is rounded to an integer, which the sum's last bits hold. None that was scaled is beyond 7.5.
_INTEGERS = 1.5 * 2**23


def magnitude(x: Value) -> Value:
    return x.bits() & 0x7FFFFFFF


def nan_unless_finite(x: Value, amax: Value) -> Value:
    return (amax < INFINITY).where(x.bits(), NAN).as_float()


def power_of_two(exponent: Value) -> Value:
    return (exponent << 23).max(1 << 22).as_float()


def load_values(address: Value, lanes: int, source: torch.dtype, dtype: torch.dtype) -> Value:
    """Values stored as `source`, rounded to `dtype`, as float32."""
    x = _widen(address.load({torch.bfloat16: I16, torch.float16: F16}.get(source, F32), lanes))
    return x if source == dtype else _widen(_narrow(x, dtype))


def store_values(address: Value, x: Value, dtype: torch.dtype) -> None:
    address.store(_narrow(x, dtype))


def _widen(x: Value) -> Value:
    if x.element == I16:
        return (x.cast("zext", I32) << 16).as_float()
    return x.cast("fpext", F32) if x.element == F16 else x


def _narrow(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        rounded = x.bits() + ((x.bits() >> 16) & 1) + 0x7FFF
        return ((magnitude(x) < INFINITY + 1).where(rounded, NAN) >> 16).cast("trunc", I16)
    return x.cast("fptrunc", F16) if dtype == torch.float16 else x


def _lowest_binade(element: Element) -> int:
    """The float32 exponent field of the element's smallest normal value."""
    return 121 if element is E4M3 else 127


def _saturate(x: Value, element: Element) -> tuple[Value, Value]:
    """`|x|`, saturated, and the bits of the power of two at which its binade in the element type begins."""
    size = magnitude(x).as_float().min(element.largest)
    return size, (size.bits() & INFINITY).max(_lowest_binade(element) << 23)


def round_to_bf16(x: Value) -> Value:
    return _widen(_narrow(x, torch.bfloat16))


def round_element(x: Value, element: Element) -> Value:
    if element is INTEGER:
        return x + _INTEGERS - _INTEGERS
    size, binade = _saturate(x, element)
    # So large that the sum's last place is the element's, and the addition does the rounding.
    power = (binade + ((23 - element.mantissa_bits) << 23)).as_float()
    return ((size + power - power).bits() | (x.bits() & SIGN)).as_float()


def encode(x: Value, element: Element) -> Value:
    """A code in the lowest byte of each int32 lane."""
    if element is INTEGER:
        return (x + (_INTEGERS + ZERO)).bits()
    size, binade = _saturate(x, element)
    shift, width = 23 - element.mantissa_bits, 8 // element.per_byte
    # As in `round_element`, but the addend's last bits count the codes of lower binades, so the sum ends in the code.
    addend = binade + (binade >> shift) + ((shift << 23) - (_lowest_binade(element) << element.mantissa_bits))
    return (size + addend.as_float()).bits() | ((x.bits() >> (32 - width)) & (1 << (width - 1)))


def store_elements(address: Value, x: Value, element: Element) -> None:
    codes = encode(x, element).cast("trunc", I8)
    if element.per_byte == 2:
        pairs = codes.regroup(I16, x.lanes // 2)
        codes = (pairs | (pairs >> 4)).cast("trunc", I8)
    address.store(codes)


def load_elements(address: Value, lanes: int, element: Element) -> Value:
    codes = address.load(I8, lanes // element.per_byte)
    if element.per_byte == 2:
        pairs = codes.cast("zext", I16)
        codes = ((pairs | (pairs << 4)) & 0x0F0F).regroup(I8, lanes)
    if element is INTEGER:
        return codes.cast("uitofp", F32) - ZERO
    codes, width, lowest = codes.cast("zext", I32), 8 // element.per_byte, _lowest_binade(element)
    index = codes & ((1 << (width - 1)) - 1)
    # Two cases rather than one multiplication of a subnormal float32, which many processors do very slowly.
    normal = (index << (23 - element.mantissa_bits)) + ((lowest - 1) << 23)
    subnormal = index.cast("sitofp", F32) * 2.0 ** (lowest - 127 - element.mantissa_bits)
    size = (index < (1 << element.mantissa_bits)).where(subnormal.bits(), normal)
    if element is E4M3:
        size = (index < 0x7F).where(size, NAN)
    return (size | ((codes << (32 - width)) & SIGN)).as_float()
