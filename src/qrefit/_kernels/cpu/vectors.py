"""Just enough of a language to write vector kernels in: Python operators that emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector in the function being built. A scalar or a Python number is spread to match a vector.

    Integers are signed, and floating-point operations are IEEE, never fused or reordered.
    """

    builder: ir.IRBuilder
    llvm: Any

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return getattr(self.llvm.type, "count", 0)

    @property
    def element(self) -> ir.Type:
        return self.llvm.type.element if self.lanes else self.llvm.type

    def like(self, number: float, element: ir.Type | None = None) -> Value:
        """A constant with as many lanes."""
        element = element or self.element
        scalar = ir.Constant(element, float(number) if element == F32 else number)
        return self._new(ir.Constant(_type(element, self.lanes), [scalar] * self.lanes) if self.lanes else scalar)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        empty = ir.Constant(_type(self.element, lanes), ir.Undefined)
        first = self.builder.insert_element(empty, self.llvm, I32(0))
        return self._new(self.builder.shuffle_vector(first, empty, ir.Constant(_type(I32, lanes), None)))

    def cast(self, instruction: str, element: ir.Type) -> Value:
        return self._new(getattr(self.builder, instruction)(self.llvm, _type(element, self.lanes)))

    def regroup(self, element: ir.Type, lanes: int) -> Value:
        """The same bits as a vector of other elements."""
        return self._new(self.builder.bitcast(self.llvm, _type(element, lanes)))

    def bits(self) -> Value:
        return self.cast("bitcast", I32)

    def as_float(self) -> Value:
        return self.cast("bitcast", F32)

    def where(self, yes: Value, no: Value | float) -> Value:
        return self._new(self.builder.select(self.llvm, *yes._matched(no)))

    def max(self, other: Value | float) -> Value:
        """Keeps a NaN in `self`."""
        left, right = map(self._new, self._matched(other))
        return (left < right).where(right, left)

    def min(self, other: Value | float) -> Value:
        left, right = map(self._new, self._matched(other))
        return (right < left).where(right, left)

    def largest_lane(self) -> Value:
        """Of integers that are not negative."""
        name = f"llvm.vector.reduce.umax.v{self.lanes}{self.element}"
        reduce = self._intrinsic(name, ir.FunctionType(self.element, [self.llvm.type]))
        return self._new(self.builder.call(reduce, [self.llvm]))

    def load(self, element: ir.Type, lanes: int = 0) -> Value:
        """What lies at this address, which need not be aligned."""
        return self._new(self.builder.load(self._pointer(_type(element, lanes)), align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.llvm, self._pointer(value.llvm.type), align=1)

    def prefetch(self) -> None:
        """Start reading this address into the second-level cache. It need not be valid."""
        signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        self.builder.call(self._intrinsic("llvm.prefetch.p0", signature), [self._pointer(I8), I32(0), I32(2), I32(1)])

    def __add__(self, other: Value | float) -> Value:
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("", "fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Value | int) -> Value:
        """Of numbers that are not negative."""
        return self._apply("udiv", "", other)

    def __and__(self, other: Value | int) -> Value:
        return self._apply("and_", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._apply("or_", "", other)

    def __lshift__(self, other: int) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: int) -> Value:
        """Shifts zeros in."""
        return self._apply("lshr", "", other)

    def __lt__(self, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return self._new(compare("<", *self._matched(other)))

    def _new(self, llvm: Any) -> Value:
        return Value(self.builder, llvm)

    def _intrinsic(self, name: str, signature: ir.FunctionType) -> ir.Function:
        return self.builder.module.globals.get(name) or ir.Function(self.builder.module, signature, name)

    def _pointer(self, pointee: ir.Type) -> Any:
        return self.builder.inttoptr(self.llvm, pointee.as_pointer())

    def _matched(self, other: Value | float) -> tuple[Any, Any]:
        right = other if isinstance(other, Value) else self.like(other)
        lanes = max(self.lanes, right.lanes)
        return self.spread(lanes).llvm, right.spread(lanes).llvm

    def _apply(self, on_integers: str, on_floats: str, other: Value | float) -> Value:
        instruction = getattr(self.builder, on_floats if self.element == F32 else on_integers)
        return self._new(instruction(*self._matched(other)))


def _type(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def fold(start: Value, stop: Value, step: int, initial: Value, body: Callable[[Value, Value], Value]) -> Value:
    """A loop that runs at least once, and passes each turn's result of `body(index, carried)` to the next."""
    builder = start.builder
    before, inside, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(inside)
    builder.position_at_end(inside)
    index, carried = builder.phi(I64), builder.phi(initial.llvm.type)
    result = body(Value(builder, index), Value(builder, carried))
    following = Value(builder, index) + step
    for phi, first, later in ((index, start, following), (carried, initial, result)):
        phi.add_incoming(first.llvm, before)
        phi.add_incoming(later.llvm, builder.block)
    builder.cbranch((following < stop).llvm, inside, after)
    builder.position_at_end(after)
    return result


def repeat(start: Value, stop: Value, step: int, body: Callable[[Value], None]) -> None:
    """A loop that runs at least once."""

    def turn(index: Value, unused: Value) -> Value:
        body(index)
        return unused

    fold(start, stop, step, start, turn)
