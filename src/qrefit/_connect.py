"""Opens a link."""

from typing import Any, Literal

from qrefit._link.link import Link
from qrefit._link.members import join_all
from qrefit._link.options import Options
from qrefit._recipe import Recipe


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
    rollback_on: Literal["auto", "gpu", "host"] = "auto",
    image_on: Literal["auto", "gpu", "host"] = "auto",
    transport: Literal["auto", "cuda", "shm", "bytes", "broadcast"] = "auto",
    lease_seconds: float = 60,
    drain_seconds: float | None = 3600,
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
        staged: The engine receives a whole image of the checkpoint while it serves, and pauses only to rebuild.
        delta: As `staged`, but only the bytes that changed since the last sync are sent.
        group: A sharded trainer's process group. All its ranks then call `connect`, `sync` and `verify`, and those
            that have no engine give `engine=None`.
        api_key: The server's admin key, where one is set.
        rollback_on: Where the copy of the previous weights is kept. `auto` is the GPU if it has room.
        image_on: Where both sides keep the image of a staged or delta sync.
        transport: `auto` takes CUDA IPC or shared memory on one host, and otherwise sends bytes. `broadcast` reaches
            several engines at once over `torch.distributed`.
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

    if group is not None:
        from qrefit._sharded import connect_ranks  # It imports QAT, which a plain link does without.

        return connect_ranks(engine, recipe, group, settings)
    options = settings()
    return Link(join_all(engine, recipe, options), options)
