"""verl's checkpoint backend `qrefit`: the actor's ranks refit servers on other GPUs, with no worker in between."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from qrefit._errors import RecipeError
from qrefit.integrations.verl import _internals
from qrefit.integrations.verl._actor import Weights
from qrefit.integrations.verl._updater import Updater, run_due_check


class CheckpointEngine:
    """verl makes one in each rank of the actor, and one beside each rank of a server, where it does nothing."""

    wire_format = _internals.BACKEND
    run_due_check = staticmethod(run_due_check)

    def __init__(self, **_: Any) -> None:
        self._replicas: list[list[Any]] = []
        self._updater: Updater | None = None

    def set_replicas(self, replicas: list[list[Any]]) -> None:
        """Each replica's servers. verl may add and remove replicas between two updates."""
        if replicas != self._replicas and self._updater is not None:
            self._updater.close()
            self._updater = None
        self._replicas = replicas

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        if not isinstance(weights, Weights):
            raise RecipeError("checkpoint_engine.backend=qrefit needs a recipe in rollout.quantization, such as {}.")
        if self._updater is None:
            own = self._replicas[dist.get_rank() :: dist.get_world_size()]
            servers = [server for replica in own for server in replica]
            self._updater = Updater(weights.actor.rollout, _internals.BACKEND, servers)
        await self._updater.update(weights, global_steps)

    @staticmethod
    def build_topology(actors: int, rollouts: int, metadata: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {}

    def _nothing(self, **_: Any) -> None:
        """A link makes its own connections."""

    prepare = init_process_group = finalize = receive_weights = _nothing
