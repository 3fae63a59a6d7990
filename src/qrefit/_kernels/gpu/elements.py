"""Arithmetic on single values that gives exactly the definition's bits.

`NATIVE` selects the instructions of compute capability 9.0 and later. Without it only integer and IEEE operations are
used, which older GPUs and Triton's interpreter also have. Kernels are compiled without fusing multiplies and adds.
"""

# Triton reads annotations as its own types, so tensors carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from qrefit._formats import int4

INFINITY = tl.constexpr(0x7F800000)
INT4_ZERO = tl.constexpr(int4.ZERO)
INTEGERS = tl.constexpr(1.5 * 2**23)  # Added to this, a value is rounded to an integer, which the sum's last bits hold.


@triton.jit
def bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x):
    return x.to(tl.float32, bitcast=True)


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        return from_bits(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def narrow(x, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    if tl.bfloat16 == DTYPE and not NATIVE:
        rounded = (bits(x) + 0x7FFF + ((bits(x) >> 16) & 1)) >> 16
        return tl.where(x == x, rounded, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x, AXIS: tl.constexpr, NATIVE: tl.constexpr):
    """The largest magnitude along an axis, or along all for None; NaN if there is one."""
    if NATIVE:
        return tl.reduce(tl.abs(x), AXIS, _larger)
    return from_bits(tl.max(bits(x) & 0x7FFFFFFF, AXIS))


@triton.jit
def nan_unless_finite(x, amax):
    return from_bits(tl.where(bits(amax) < INFINITY, bits(x), 0x7FC00000))


@triton.jit
def power_of_two(exponent):
    return from_bits(tl.maximum(exponent << 23, 1 << 22))


@triton.jit
def constant(value: tl.constexpr):
    return tl.full((), value, tl.float32)


@triton.jit
def divide(x, divisor, NATIVE: tl.constexpr):
    """IEEE division of many values by one positive, normal number, exact wherever an element type could tell."""
    if NATIVE:
        # With the correctly rounded reciprocal, one correction step gives the correctly rounded quotient. A tiny
        # divisor is lifted first, or the remainder would underflow. The signs are arranged so that -0 stays -0.
        lift = tl.where(divisor < 2.0**-60, 2.0**64, 1.0)
        divisor *= lift
        reciprocal = tl.div_rn(constant(1.0), divisor)
        quotient = x * (reciprocal * lift)
        excess = tl.fma(quotient, divisor, x * (lift * -1.0))
        return tl.fma(excess, reciprocal * -1.0, quotient)
    return tl.div_rn(x, divisor)


@triton.jit
def divide_by_short(x, divisor, NATIVE: tl.constexpr):
    """IEEE division by a normal E4M3 or BF16 value, without the branch of a general division. -0 becomes 0."""
    if NATIVE:
        # A quotient by eight significant bits is never near a rounding boundary, so a rough reciprocal will do.
        reciprocal = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)
        quotient = x * reciprocal
        return tl.fma(tl.fma(quotient * -1.0, divisor, x), reciprocal, quotient)
    return tl.div_rn(x, divisor)


@triton.jit
def _add_step(x, FP4: tl.constexpr):
    """`|x|`, saturated, plus a power of two so large that the sum's last place is the element's; and that power."""
    size = tl.minimum(tl.abs(x), 6.0 if FP4 else 448.0)
    binade = tl.maximum(bits(size) & INFINITY, (127 if FP4 else 121) << 23)
    power = from_bits(binade + ((22 if FP4 else 20) << 23))
    return size + power, power


@triton.jit
def round_element(x, FP4: tl.constexpr, NATIVE: tl.constexpr):
    if NATIVE and not FP4:
        return x.to(tl.float8e4nv).to(tl.float32)
    total, power = _add_step(x, FP4)
    return from_bits(bits(total - power) | (bits(x) & -0x80000000))


@triton.jit
def encode_e4m3(x, NATIVE: tl.constexpr):
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    total, power = _add_step(x, False)
    code = bits(total) - bits(power) + (bits(power) >> 20) - (141 << 3)
    return (code | ((bits(x) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode_e4m3(code, NATIVE: tl.constexpr):
    if NATIVE:
        return code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    code = code.to(tl.int32)
    value = from_bits(((code & 0x7F) << 20) | ((code & 0x80) << 24)) * 2.0**120
    return from_bits(tl.where((code & 0x7F) == 0x7F, 0x7FC00000, bits(value)))


@triton.jit
def _ramp(x, slope, START: tl.constexpr, NATIVE: tl.constexpr):
    """`|x| * slope - START`, clamped to [0, 1]: one instruction."""
    if NATIVE:
        return tl.inline_asm_elementwise(
            "{.reg .f32 a; abs.f32 a, $1; fma.rn.sat.f32 $0, a, $2, $3;}",
            "=f,f,f,f",
            [x, slope, constant(-START)],
            tl.float32,
            True,
            1,
        )
    return tl.minimum(tl.maximum(tl.abs(x) * slope - START, 0.0), 1.0)


@triton.jit
def _append_e2m1(word, x, half, NATIVE: tl.constexpr):
    # The code is a piecewise linear function of the magnitude, rounded: three ramps of 4, 2 and 1 codes. Adding to
    # 2^23 rounds ties to even. This keeps the work on the floating-point units, which are twice as wide.
    code = tl.fma(_ramp(x, half, 0.0, NATIVE), 4.0, 2.0**23)
    code = tl.fma(_ramp(x, half, 1.0, NATIVE), 2.0, code) + _ramp(x, half, 2.0, NATIVE)
    if NATIVE:
        word = tl.inline_asm_elementwise("shf.l.wrap.b32 $0, $1, $2, 1;", "=r,r,r", [bits(x), word], tl.int32, True, 1)
    else:
        word = (word << 1) | ((bits(x) >> 31) & 1)
    return (word << 3) + bits(code)


@triton.jit
def encode_e2m1(x, power, NATIVE: tl.constexpr):
    """`[blocks, width]` values, each times its block's power of two, as `[blocks, width / 8]` words of eight codes."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 2, 2, 2)))
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    x0, x4 = tl.split(x04)
    x2, x6 = tl.split(x26)
    x1, x5 = tl.split(x15)
    x3, x7 = tl.split(x37)
    half = power * 0.5
    word = _append_e2m1(tl.zeros(x0.shape, tl.int32), x7, half, NATIVE)
    word = _append_e2m1(word, x6, half, NATIVE)
    word = _append_e2m1(word, x5, half, NATIVE)
    word = _append_e2m1(word, x4, half, NATIVE)
    word = _append_e2m1(word, x3, half, NATIVE)
    word = _append_e2m1(word, x2, half, NATIVE)
    word = _append_e2m1(word, x1, half, NATIVE)
    word = _append_e2m1(word, x0, half, NATIVE)
    return word + 0x05000000  # Cancels what the shifts have left of the eight copies of the bits of 2^23.


@triton.jit
def decode_e2m1(words):
    """`[blocks, width / 8]` words as `[blocks, width]` values."""
    top = words[:, :, None] << (28 - 4 * tl.arange(0, 8))[None, None, :]
    values = from_bits((top >> 6) & (-0x80000000 | (7 << 22))) * 2.0**126
    return tl.reshape(values, (words.shape[0], words.shape[1] * 8))


@triton.jit
def round_integer(x):
    return (x + INTEGERS) - INTEGERS


@triton.jit
def encode_int4(x):
    """`[blocks, width]` values within 7.5 of zero as `[blocks, width / 8]` words of eight codes."""
    codes = tl.reshape(bits(x + (INTEGERS + INT4_ZERO)), (x.shape[0], x.shape[1] // 8, 8))
    # The constant is what the shifts leave of the eight copies of the bits of `INTEGERS`.
    return tl.sum(codes << (4 * tl.arange(0, 8))[None, None, :], 2) - 0x3F400000


@triton.jit
def decode_int4(words):
    codes = (words[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15
    return tl.reshape((codes - INT4_ZERO).to(tl.float32), (words.shape[0], words.shape[1] * 8))
