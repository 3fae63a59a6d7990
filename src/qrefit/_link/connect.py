"""Finds out what each engine is, and checks that all sides mean the same tensors."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

from qrefit._errors import QrefitError, RecipeError
from qrefit._link.link import Link
from qrefit._link.replica import Replica
from qrefit._recipe import Recipe
from qrefit._transaction import LocalEngine
from qrefit._transaction.messages import IN_FLIGHT, MAX_LEASE_SECONDS, ROLLBACK_PLACES, is_count
from qrefit._transport.http import HttpEndpoint
from qrefit._transport.wire import Endpoint


def _endpoint(engine: Any, api_key: str | None) -> Endpoint:
    if isinstance(engine, str):
        return HttpEndpoint(engine, api_key)
    if isinstance(local := getattr(engine, "_qrefit", engine), LocalEngine):
        return local
    if hasattr(engine, "tokenizer_manager"):
        from qrefit.engines.sglang._plugin.endpoint import EngineEndpoint

        return EngineEndpoint(engine)
    raise QrefitError(
        f"A {type(engine).__name__} is no engine. Give an EmbeddedEngine, an sglang.Engine, a URL, or a list of these."
    )


def _require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise RecipeError(f"{name} is {value!r}. Choose one of {', '.join(choices)}.")


def _require_agreement(replicas: Sequence[Replica], recipe: Recipe | None) -> None:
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


def connect(
    engine: Any,
    recipe: Recipe | None = None,
    *,
    bucket_bytes: int | None = None,
    on_failure: Literal["rollback", "block"] = "rollback",
    in_flight: Literal["drain", "abort", "continue"] = "drain",
    api_key: str | None = None,
    rollback_on: Literal["auto", "gpu", "host"] = "auto",
    transport: Literal["auto", "cuda", "shm", "bytes"] = "auto",
    lease_seconds: float = 60,
) -> Link:
    """Opens a link to an `EmbeddedEngine`, an `sglang.Engine`, a URL, or a list of these.

    Args:
        engine: The engine or engines. They must hold one model under one recipe.
        recipe: The engine knows its own. One given here must agree with it.
        bucket_bytes: The size of each of the sender's two buffers: by default 2 GiB on a GPU, else 256 MiB.
            A buffer grows to hold the model's largest matrix.
        on_failure: `rollback` restores the previous weights. `block` keeps no copy of them, and leaves the engine
            refusing to generate until a sync succeeds.
        in_flight: Requests that are running finish first (`drain`), are aborted, or go on under the new weights.
        api_key: The server's admin key, where one is set.
        rollback_on: Where the copy of the previous weights is kept. `auto` is the GPU if it has room.
        transport: `auto` takes CUDA IPC or shared memory on one host, and otherwise sends bytes.
        lease_seconds: For how long an engine waits for a trainer that has gone silent in mid-sync.

    Raises:
        RecipeError: A setting is wrong, or the sides' recipes differ.
        SyncError: An engine cannot be reached, or was not launched for qrefit.
    """
    _require_choice("on_failure", on_failure, ("rollback", "block"))
    _require_choice("in_flight", in_flight, IN_FLIGHT)
    _require_choice("rollback_on", rollback_on, ROLLBACK_PLACES)
    _require_choice("transport", transport, ("auto", "cuda", "shm", "bytes"))
    if bucket_bytes is not None and not (is_count(bucket_bytes) and bucket_bytes > 0):
        raise RecipeError(f"bucket_bytes is {bucket_bytes!r}. Give a whole number of bytes, above 0.")
    if type(lease_seconds) not in (int, float) or not 0 < lease_seconds <= MAX_LEASE_SECONDS:
        raise RecipeError(f"lease_seconds is {lease_seconds!r}. Give a number above 0, up to {MAX_LEASE_SECONDS}.")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Give a qrefit.Recipe; Recipe.load reads a file.")
    engines = list(engine) if isinstance(engine, (list, tuple)) else [engine]
    if not engines or len({each if isinstance(each, str) else id(each) for each in engines}) < len(engines):
        raise QrefitError("The list of engines is empty, or holds one twice.")
    with ExitStack() as unless_connected:
        replicas = []
        for each in engines:
            replicas.append(Replica(_endpoint(each, api_key)))
            unless_connected.callback(replicas[-1].close)
        _require_agreement(replicas, recipe)
        rollback = rollback_on if on_failure == "rollback" else None
        terms = {"rollback": rollback, "in_flight": in_flight, "lease": lease_seconds}
        link = Link(replicas, bucket_bytes, transport, terms)
        unless_connected.pop_all()
        return link
