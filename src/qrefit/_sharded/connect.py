"""`connect` with a process group: each rank connects to its own engines, and all learn what the engines hold."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from qrefit._errors import EngineStatus, QrefitError, RecipeError
from qrefit._link.channel import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES
from qrefit._link.link import Link
from qrefit._link.members import join_all
from qrefit._link.options import Options
from qrefit._link.replica import Replica
from qrefit._manifest import Manifest
from qrefit._recipe import Recipe
from qrefit._sharded.link import ShardedLink
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.sender import ShardedSender
from qrefit._transport.http import HttpEndpoint


class _Offer(NamedTuple):
    """What a rank with engines tells the others."""

    bucket_bytes: int | None
    engines: tuple[EngineStatus, ...]
    servers: list[tuple[str, str]]  # Host and URL, since `localhost` is another server on each host.


def _offer(replicas: Sequence[Replica], bucket_bytes: int | None) -> _Offer:
    remote = [replica for replica in replicas if isinstance(replica.endpoint, HttpEndpoint)]
    servers = [(replica.hello["ranks"][0]["host"], replica.endpoint.name) for replica in remote]
    return _Offer(bucket_bytes, tuple(replica.status for replica in replicas), servers)


def _require_distinct(ranks: Ranks, offers: dict[int, _Offer]) -> None:
    if not offers:
        raise QrefitError("engine is None on every rank. Give at least one rank an engine.")
    users: dict[tuple[str, str], list[int]] = {}
    for rank, offer in offers.items():
        for server in offer.servers:
            users.setdefault(server, []).append(rank)
    for (_, url), these in users.items():
        if these[1:]:
            raise QrefitError(f"{url} is given on {ranks.name(these)}. Give it on one, and engine=None on the others.")


def _require_same(manifest: Manifest, source: str, replicas: Sequence[Replica], recipe: Recipe | None) -> None:
    if replicas and (lines := replicas[0].manifest.differences(manifest)):
        raise RecipeError(
            f"This rank's engine (here) and that of {source} (there) hold different models or recipes: "
            f"{'; '.join(lines)}. Give each a link of its own."
        )
    if not isinstance(recipe, Recipe | None):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Give a qrefit.Recipe; Recipe.load reads a file.")
    if not replicas and recipe is not None and (lines := manifest.with_recipe(recipe).differences(manifest)):
        raise RecipeError(
            f"The recipe given (here) is not the engine's (there): {'; '.join(lines)}. "
            f"Use one recipe on both sides. The engine's is {manifest.recipe}."
        )


def connect_ranks(engine: Any, recipe: Recipe | None, group: Any, settings: Callable[[], Options]) -> Link:
    """A collective call. `settings` may raise, and that too is then raised on all ranks."""
    ranks = Ranks(group)
    try:
        with ExitStack() as unless_connected:
            with ranks.deferring_interrupts():
                link = _connect(ranks, engine, recipe, settings, unless_connected)
            unless_connected.pop_all()
            return link
    except Halted as halted:
        raise halted.kind(str(halted)) from halted.__cause__


def _connect(
    ranks: Ranks, engine: Any, recipe: Recipe | None, settings: Callable[[], Options], undo: ExitStack
) -> Link:
    replicas: list[Replica] = []
    offer = None
    with ranks.guard(), ranks.away():
        options = settings()
        if engine is not None:
            replicas = join_all(engine, recipe, options)
            for replica in replicas:
                undo.callback(replica.close)
            offer = _offer(replicas, options.bucket_bytes)
    ranks.meet()
    offers = {rank: each for rank, each in enumerate(ranks.agree(offer)) if each is not None}
    _require_distinct(ranks, offers)
    source = min(offers)
    described = ranks.broadcast(replicas[0].hello["manifest"] if ranks.rank == source else None, source)
    default = HOST_BUCKET_BYTES if ranks.device.type == "cpu" else GPU_BUCKET_BYTES
    bucket_bytes = min((each.bucket_bytes for each in offers.values() if each.bucket_bytes), default=default)
    with ranks.guard():
        manifest = replicas[0].manifest if ranks.rank == source else Manifest.from_dict(described)
        _require_same(manifest, ranks.name([source]), replicas, recipe)
        sender = ShardedSender(manifest, ranks, list(offers), bucket_bytes)
        own = Link(replicas, options, sender) if replicas else None
    ranks.vote()
    return ShardedLink(ranks, manifest, sender, own, {rank: each.engines for rank, each in offers.items()})
