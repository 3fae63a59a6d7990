"""What a module does with its linear layers, read from the source of its class.

The source is read and not run. A forward pass on the meta device would stop at the first step that depends on data, and
could hand a patched-in GPU kernel a tensor that has no memory.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

_CHOICES = ("topk", "argmax", "argsort", "sort", "multinomial")
_PRODUCTS = ("matmul", "mm", "bmm", "einsum", "linear", "scaled_dot_product_attention")
_DESCRIPTIONS = ("dtype", "device", "shape", "ndim", "size", "numel", "is_cuda", "requires_grad")
_INSPECTIONS = ("isinstance", "hasattr", "getattr")

# The linear layers from whose outputs a value is made, with no further matrix product in between.
Origins = frozenset[str]
Variables = dict[str, Origins]


@dataclass(frozen=True)
class Uses:
    """The linear layers of one module that are more than projections, by their attribute names."""

    routers: frozenset[str] = frozenset()  # Experts are chosen by their outputs.
    read: frozenset[str] = frozenset()  # The module computes with their weights, and does not call them.
    fused: frozenset[str] = frozenset()  # In training only, it passes their weights to a fused kernel.


def uses_of(module: nn.Module) -> Uses:
    """Empty for a class without source, whose layers are then judged by their names alone."""
    if not any(map(_is_linear, module.children())):
        return Uses()
    serving, training = _Walk(module, training=False), _Walk(module, training=True)
    read = serving.read | serving.passed | training.read
    has_experts = any("expert" in name for name in (*vars(module), *module._modules))
    return Uses(frozenset(serving.chosen_by if has_experts else ()), frozenset(read), frozenset(training.passed - read))


@functools.cache
def _classes(module_name: str) -> dict[str, ast.ClassDef]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    except (KeyError, OSError, TypeError, SyntaxError):
        return {}
    return {node.name: node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}


@functools.cache
def _methods(kind: type) -> dict[str, ast.FunctionDef]:
    """As the file has them, whatever has been patched since, so that every process finds the same."""
    methods: dict[str, ast.FunctionDef] = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith(("torch.", "builtins")):
            found = _classes(base.__module__).get(base.__name__)
            methods |= {node.name: node for node in (found.body if found else ()) if isinstance(node, ast.FunctionDef)}
    return methods


def _is_linear(module: nn.Module | None) -> bool:
    """Also inside PEFT's wrapper."""
    return isinstance(getattr(module, "base_layer", module), nn.Linear)


def _own(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


class _Walk:
    """One pass over `forward` and the methods that it calls, along the branches that this module can take."""

    def __init__(self, module: nn.Module, training: bool) -> None:
        self._module, self._training = module, training
        self._methods = _methods(type(module))  # type: ignore[arg-type]
        self._calling: list[str] = []
        self.chosen_by: set[str] = set()
        self.read: set[str] = set()
        self.passed: set[str] = set()  # Their weights are arguments of a function that is not PyTorch's.
        self._method("forward", [], {})

    def _method(self, name: str, positional: list[Origins], named: Variables) -> Origins:
        if name not in self._methods or name in self._calling:
            return Origins()
        parameters = [each.arg for each in self._methods[name].args.args if each.arg != "self"]
        variables = dict(zip(parameters, positional, strict=False)) | named
        self._calling.append(name)
        self._steps(self._methods[name].body, variables)
        self._calling.pop()
        return variables.get("return", Origins())

    def _steps(self, nodes: Iterable[ast.AST], variables: Variables) -> None:
        for node in nodes:
            match node:
                case ast.If(test, body, otherwise):
                    self._branches(self._holds(test), body, otherwise, variables)
                case ast.Assign(targets, value):
                    origins = self._value(value, variables)
                    for target in targets:
                        names = target.elts if isinstance(target, ast.Tuple) else [target]
                        variables |= {name.id: origins for name in names if isinstance(name, ast.Name)}
                case ast.Return(value) if value is not None:
                    variables["return"] = variables.get("return", Origins()) | self._value(value, variables)
                case ast.expr():
                    self._value(node, variables)
                case _:
                    self._steps(ast.iter_child_nodes(node), variables)

    def _branches(self, holds: bool | None, body: list[ast.stmt], other: list[ast.stmt], variables: Variables) -> None:
        if holds is not None:
            self._steps(body if holds else other, variables)
            return
        taken = dict(variables)
        self._steps(body, taken)
        self._steps(other, variables)
        variables |= {name: origins | variables.get(name, origins) for name, origins in taken.items()}

    def _holds(self, test: ast.expr) -> bool | None:
        """The outcome of a test of the module's settings. None if it may depend on anything else."""
        match test:
            case ast.BoolOp(operator, parts):
                outcomes, decisive = [self._holds(part) for part in parts], isinstance(operator, ast.Or)
                return decisive if decisive in outcomes else None if None in outcomes else not decisive
            case ast.UnaryOp(ast.Not(), part):
                return None if (outcome := self._holds(part)) is None else not outcome
            case ast.Attribute(ast.Name("self"), "training"):
                return self._training
            case ast.Attribute(ast.Name("self"), name) if isinstance(vars(self._module).get(name), bool):
                return vars(self._module)[name]
        return None

    def _weight_of(self, node: ast.AST) -> str | None:
        """The layer in `self.layer.weight`."""
        layer = _own(node.value) if isinstance(node, ast.Attribute) and node.attr == "weight" else None
        return layer if _is_linear(self._module._modules.get(layer or "")) else None

    def _value(self, node: ast.AST, variables: Variables) -> Origins:
        if layer := self._weight_of(node):
            self.read.add(layer)
            return Origins([layer])
        match node:
            case ast.Name(name):
                return variables.get(name, Origins())
            case ast.Attribute(_, name) if name in _DESCRIPTIONS:
                return Origins()
            case ast.Call(ast.Name(name)) if name in _INSPECTIONS:
                return Origins()
            case ast.Call():
                return self._call(node, variables)
        origins = Origins().union(*(self._value(child, variables) for child in ast.iter_child_nodes(node)))
        return Origins() if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) else origins

    def _call(self, call: ast.Call, variables: Variables) -> Origins:
        if isinstance(call.func, ast.Name):  # A function of the model's file, or a kernel.
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                if layer := self._weight_of(argument):
                    self.passed.add(layer)
                else:
                    self._value(argument, variables)
            return Origins()
        positional = [self._value(argument, variables) for argument in call.args]
        named = {keyword.arg or "": self._value(keyword.value, variables) for keyword in call.keywords}
        origins = self._value(call.func, variables).union(*positional, *named.values())
        if name := _own(call.func):
            child = self._module._modules.get(name)
            if child is None:
                return self._method(name, positional, named)
            if _is_linear(child):
                return Origins([name])
            return Origins() if any(weight.ndim > 1 for weight in child.parameters()) else origins
        operation = call.func.attr if isinstance(call.func, ast.Attribute) else None
        if operation in _CHOICES:
            self.chosen_by |= origins
        return Origins() if operation in _PRODUCTS else origins
