"""Opens a link."""

from contextlib import ExitStack
from typing import Any, Literal

from qrefit._link.link import Link
from qrefit._link.members import meet
from qrefit._link.options import Options
from qrefit._manifest import Manifest
from qrefit._recipe import Recipe
from qrefit._sender import Sender, Source
from qrefit._sharded.ranks import Alone, Halted, Ranks


def connect(
    engine: Any,
    recipe: Recipe | None = None,
    *,
    bucket_bytes: int | None = None,
    on_failure: Literal["rollback", "block"] = "rollback",
    in_flight: Literal["drain", "abort", "continue"] = "drain",
    staged: bool = False,
    delta: bool = False,
    group: Any = None,
    api_key: str | None = None,
    rollback_on: Literal["auto", "gpu", "host", "reserved"] = "auto",
    image_on: Literal["auto", "gpu", "host"] = "auto",
    transport: Literal["auto", "cuda", "shm", "bytes", "broadcast", "nixl"] = "auto",
    lease_seconds: float = 60,
    drain_seconds: float | None = 3600,
) -> Link:
    """Opens a link to an `EmbeddedEngine`, an `sglang.Engine`, a `vllm.LLM` or `AsyncLLM`, a URL, or a list of these.

    Args:
        engine: The engine or engines. They must hold one model under one recipe. An SGLang router's URL stands for
            its workers, as they are at each call.
        recipe: The engine knows its own. One given here must agree with it.
        bucket_bytes: The size of each of a trainer rank's two buffers: by default 2 GiB on a GPU, else 256 MiB.
            A buffer grows to hold the model's largest matrix.
        on_failure: `rollback` restores the previous weights. `block` keeps no copy of them, and leaves the engine
            refusing to generate until a sync succeeds.
        in_flight: Requests that are running finish first (`drain`), are aborted, or go on under the new weights.
        staged: The engine receives a whole image of the checkpoint while it serves, and pauses only to rebuild.
        delta: As `staged`, but only the bytes that changed since the last sync are sent.
        group: A sharded trainer's process group. All its ranks then call `connect`, `sync` and `verify`, and those
            that have no engine give `engine=None`.
        api_key: The server's admin key, where one is set.
        rollback_on: Where the copy of the previous weights is kept. `auto` is the GPU if it has room. `reserved`
            is GPU memory that the engine keeps between syncs, which is faster.
        image_on: Where both sides keep the image of a staged or delta sync.
        transport: For each pair of a trainer rank and an engine rank, `auto` takes the first of these that attaches:
            `cuda` (IPC), `shm`, `nixl`, `broadcast` (`torch.distributed`), and `bytes` (HTTP).
        lease_seconds: For how long either side waits for the other once that has gone silent, or a rank has stopped.
        drain_seconds: For how long a sync waits for running requests. Then it fails, and the engine goes on serving.
            None sets no limit.

    Raises:
        RecipeError: A setting is wrong, or the sides' recipes differ.
        SyncError: An engine cannot be reached, or was not launched for qrefit.
    """
    image = image_on if staged or delta else None

    def settings() -> Options:
        return Options(
            bucket_bytes,
            on_failure,
            in_flight,
            rollback_on,
            image,
            delta,
            transport,
            lease_seconds,
            drain_seconds,
            api_key,
        )

    ranks = Alone() if group is None else Ranks(group)
    try:
        with ExitStack() as unless_connected:
            with ranks.deferring_interrupts():
                members = meet(ranks, engine, recipe, settings, unless_connected)
            link = Link(ranks, members, _source(members.manifest, ranks, staged=image is not None))
            unless_connected.pop_all()
            return link
    except Halted as halted:
        raise halted.kind(str(halted)) from halted.__cause__


def _source(manifest: Manifest, ranks: Ranks, *, staged: bool) -> Source:
    if ranks.group is None:
        return Sender(manifest, repeats=not staged)
    from qrefit._sharded.source import ShardedSource  # It imports QAT, which a plain link does without.

    return ShardedSource(manifest, ranks)
