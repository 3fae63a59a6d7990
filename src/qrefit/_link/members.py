"""Finds out what each engine is, and checks that all sides mean the same tensors."""

import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from qrefit._errors import EngineStatus, QrefitError, RecipeError, SyncError
from qrefit._link.options import Options
from qrefit._link.replica import Foreign, Replica
from qrefit._link.router import Router
from qrefit._manifest import Manifest
from qrefit._recipe import Recipe
from qrefit._sharded.ranks import Ranks
from qrefit._transaction import LocalEngine
from qrefit._transport.http import HttpEndpoint
from qrefit._transport.wire import Endpoint


class Members(NamedTuple):
    """What a rank knows once all have connected. `replicas` are its own engines, and `engines` those of each rank."""

    link_id: str
    options: Options
    manifest: Manifest
    replicas: list[Replica]
    engines: dict[int, tuple[EngineStatus, ...]]
    routers: list[Router]


class _Offer(NamedTuple):
    """What a rank with engines tells the others."""

    options: Options
    engines: tuple[EngineStatus, ...]
    servers: list[tuple[str, str]]  # Host and URL, since `localhost` is another server on each host.


def _endpoint(engine: Any, options: Options) -> Endpoint:
    if isinstance(engine, str):
        return HttpEndpoint(engine, options.api_key, options.lease_seconds)
    if isinstance(local := getattr(engine, "_qrefit", engine), LocalEngine):
        return local
    if hasattr(engine, "tokenizer_manager"):
        from qrefit.engines.sglang._plugin.endpoint import EngineEndpoint

        return EngineEndpoint(engine)
    if any(kind.__module__.startswith("vllm.") for kind in type(engine).__mro__):
        from qrefit.engines._vllm import endpoint

        return endpoint.EngineEndpoint(engine)
    raise QrefitError(
        f"A {type(engine).__name__} is no engine. Give an EmbeddedEngine, an sglang.Engine, a vllm.LLM or AsyncLLM, "
        "a URL, or a list of these."
    )


def join(engine: Any, options: Options, others: Sequence[Replica]) -> Replica:
    if any(other.engine is engine or (isinstance(engine, str) and other.engine == engine) for other in others):
        raise QrefitError("One engine is given twice. Give each once.")
    replica = Replica(engine, _endpoint(engine, options), options.lease_seconds)
    if unwatched := replica.hello.get("unwatched"):
        warnings.warn(
            f"{replica.endpoint.name} cannot watch its ranks {unwatched}, since it does not reach the store of "
            "their process group. If one of them stops, a sync waits an hour for it.",
            stacklevel=4,
        )
    return replica


def require_one_model(replicas: Sequence[Replica]) -> None:
    first = replicas[0]
    for other in replicas[1:]:
        if lines := first.manifest.differences(other.manifest):
            raise RecipeError(
                f"{first.endpoint.name} (here) and {other.endpoint.name} (there) hold different models or recipes: "
                f"{'; '.join(lines)}. Give each a link of its own."
            )


def add(engine: Any, options: Options, replicas: list[Replica]) -> None:
    """Joins an engine, which must hold what the others do."""
    replica = join(engine, options, replicas)
    try:
        require_one_model([*replicas[:1], replica])
    except QrefitError:
        replica.close()
        raise
    replicas.append(replica)


def follow(router: Router, options: Options, replicas: list[Replica]) -> list[Replica]:
    """Adds the router's new workers to `replicas`. Takes out those that have left it, and returns them.

    A worker that cannot join is an error at first. Later it must not keep the others from their weights.
    """
    workers, strict = router.workers(), not router.joined
    for url in workers:
        try:
            if all(replica.engine != url for replica in replicas):
                add(url, options, replicas)
                router.joined.add(url)
        except QrefitError as error:
            if strict:
                raise
            warnings.warn(f"The router's worker {url} is not refitted. {error}", stacklevel=2)
    gone = router.joined.difference(workers)
    left = [replica for replica in replicas if replica.is_remote and replica.engine in gone]
    if len(left) == len(replicas):
        raise SyncError(f"None of the workers of {router.url} can be refitted. Nothing changed.")
    replicas[:] = [replica for replica in replicas if replica not in left]
    router.joined -= gone
    return left


def _close_all(replicas: list[Replica]) -> None:
    for replica in replicas:
        replica.close()


def _join_own(engine: Any, options: Options, replicas: list[Replica], routers: list[Router], undo: ExitStack) -> _Offer:
    """`engine` is one, or a list."""
    undo.callback(_close_all, replicas)
    for each in engine if isinstance(engine, (list, tuple)) else [engine]:
        try:
            add(each, options, replicas)
        except Foreign:
            if (router := Router(each, options)).listed() is None:
                raise
            routers.append(router)
    for router in routers:
        follow(router, options, replicas)
    if not replicas:
        raise QrefitError("The list of engines is empty.")
    remote = [replica for replica in replicas if replica.is_remote]
    servers = [(replica.hello["ranks"][0]["host"], replica.endpoint.name) for replica in remote]
    return _Offer(replace(options, api_key=None), tuple(replica.status for replica in replicas), servers)


def _require_distinct(ranks: Ranks, offers: dict[int, _Offer]) -> None:
    if not offers:
        raise QrefitError("engine is None on every rank. Give at least one rank an engine.")
    users: dict[tuple[str, str], list[int]] = {}
    for rank, offer in offers.items():
        for server in offer.servers:
            users.setdefault(server, []).append(rank)
    for (_, url), these in users.items():
        if len(set(these)) > 1:
            raise QrefitError(f"{url} is given on {ranks.name(these)}. Give it on one, and engine=None on the others.")


def _shared(options: Options, asked: Sequence[Options]) -> Options:
    """All ranks quantize in the same rounds, so they take those settings from the ranks that have engines."""
    place = next((each.image_on for each in asked if each.image_on), None)
    return replace(
        options,
        bucket_bytes=min((each.bucket_bytes for each in asked if each.bucket_bytes), default=None),
        image_on=place and (options.image_on or place),
        delta=any(each.delta for each in asked),
    )


def meet(ranks: Ranks, engine: Any, recipe: Recipe | None, settings: Callable[[], Options], undo: ExitStack) -> Members:
    """A collective call: each rank joins its own engines, and all learn what those hold. `settings` may raise."""
    replicas: list[Replica] = []
    routers: list[Router] = []
    offer = None
    with ranks.guard(), ranks.away():
        options = settings()
        if not isinstance(recipe, Recipe | None):
            raise RecipeError(f"recipe is a {type(recipe).__name__}. Give a qrefit.Recipe; Recipe.load reads a file.")
        if engine is not None or ranks.group is None:
            offer = _join_own(engine, options, replicas, routers, undo)
    ranks.meet()
    offers = {rank: each for rank, each in enumerate(ranks.agree(offer)) if each is not None}
    _require_distinct(ranks, offers)
    first = min(offers)
    told = (uuid.uuid4().hex, replicas[0].hello["manifest"]) if ranks.rank == first else None
    link_id, described = ranks.broadcast(told, first)
    with ranks.guard():
        manifest = replicas[0].manifest if ranks.rank == first else Manifest.from_dict(described)
        if ranks.rank != first and replicas and (lines := replicas[0].manifest.differences(manifest)):
            raise RecipeError(
                f"This rank's engine (here) and that of {ranks.name([first])} (there) hold different models or "
                f"recipes: {'; '.join(lines)}. Give each a link of its own."
            )
        if recipe is not None and (
            lines := manifest.with_recipe(recipe._ignoring([*manifest.wide])).differences(manifest)
        ):
            raise RecipeError(
                f"The recipe given (here) is not the engine's (there): {'; '.join(lines)}. "
                f"Use one recipe on both sides. The engine's is {manifest.recipe}."
            )
    ranks.vote()
    shared = _shared(options, [each.options for each in offers.values()])
    return Members(link_id, shared, manifest, replicas, {rank: each.engines for rank, each in offers.items()}, routers)
