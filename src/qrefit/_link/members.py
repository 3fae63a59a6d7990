"""Finds out what each engine is, and checks that all sides mean the same tensors."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from qrefit._errors import QrefitError, RecipeError
from qrefit._link.options import Options
from qrefit._link.replica import Replica
from qrefit._recipe import Recipe
from qrefit._transaction import LocalEngine
from qrefit._transport.http import HttpEndpoint
from qrefit._transport.wire import Endpoint


def _endpoint(engine: Any, options: Options) -> Endpoint:
    if isinstance(engine, str):
        return HttpEndpoint(engine, options.api_key, options.lease_seconds)
    if isinstance(local := getattr(engine, "_qrefit", engine), LocalEngine):
        return local
    if hasattr(engine, "tokenizer_manager"):
        from qrefit.engines.sglang._plugin.endpoint import EngineEndpoint

        return EngineEndpoint(engine)
    raise QrefitError(
        f"A {type(engine).__name__} is no engine. Give an EmbeddedEngine, an sglang.Engine, a URL, or a list of these."
    )


def join(engine: Any, options: Options, others: Sequence[Replica]) -> Replica:
    if any(other.engine is engine or (isinstance(engine, str) and other.engine == engine) for other in others):
        raise QrefitError("One engine is given twice. Give each once.")
    replica = Replica(engine, _endpoint(engine, options), options.lease_seconds)
    if not replica.hello.get("deadlines"):
        warnings.warn(
            f"{replica.endpoint.name} runs an older qrefit, which cannot keep to drain_seconds, and waits without end "
            "for a rank that has stopped. Install this qrefit in its environment.",
            stacklevel=4,
        )
    if unwatched := replica.hello.get("unwatched"):
        warnings.warn(
            f"{replica.endpoint.name} cannot watch its ranks {unwatched}, since it does not reach the store of "
            "their process group. If one of them stops, a sync waits an hour for it.",
            stacklevel=4,
        )
    return replica


def require_one_model(replicas: Sequence[Replica], recipe: Recipe | None = None) -> None:
    first = replicas[0]
    for other in replicas[1:]:
        if lines := first.manifest.differences(other.manifest):
            raise RecipeError(
                f"{first.endpoint.name} (here) and {other.endpoint.name} (there) hold different models or recipes: "
                f"{'; '.join(lines)}. Give each a link of its own."
            )
    if recipe is not None and (lines := first.manifest.with_recipe(recipe).differences(first.manifest)):
        raise RecipeError(
            f"The recipe given (here) is not the engine's (there): {'; '.join(lines)}. "
            f"Use one recipe on both sides. The engine's is {first.manifest.recipe}."
        )


def join_all(engine: Any, recipe: Recipe | None, options: Options) -> list[Replica]:
    """`engine` is one, or a list."""
    if recipe is not None and not isinstance(recipe, Recipe):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Give a qrefit.Recipe; Recipe.load reads a file.")
    replicas: list[Replica] = []
    with ExitStack() as unless_joined:
        for each in engine if isinstance(engine, (list, tuple)) else [engine]:
            replicas.append(join(each, options, replicas))
            unless_joined.callback(replicas[-1].close)
        if not replicas:
            raise QrefitError("The list of engines is empty.")
        require_one_model(replicas, recipe)
        unless_joined.pop_all()
    return replicas
