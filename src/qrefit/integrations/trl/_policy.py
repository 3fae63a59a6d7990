"""Keeps an engine at a trainer's weights."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from qrefit._connect import connect
from qrefit._errors import RecipeError
from qrefit._qat import enable_qat
from qrefit.engines._embedded import EmbeddedEngine
from qrefit.integrations.trl._embedded import Embedded
from qrefit.integrations.trl._sampling import Sampler
from qrefit.integrations.trl._server import Server


def sampler_for(engine: Any, link_options: Mapping[str, Any]) -> Sampler:
    if isinstance(engine, str):
        return server_at(engine, link_options)
    if isinstance(engine, EmbeddedEngine):
        return Embedded(engine)
    raise RecipeError(
        f"`engine` is a {type(engine).__name__}. Give an EmbeddedEngine, or the URL of an SGLang server. For several "
        "servers, give their router's."
    )


def server_at(url: str, link_options: Mapping[str, Any]) -> Server:
    return Server(url.strip().rstrip("/"), link_options.get("api_key"))


class Policy:
    """The model on both sides: the link to the engine, and the trainer's QAT. Every process makes each call.

    A server is one engine for all processes, so the first speaks to it. An embedded engine is its own process's.
    """

    def __init__(
        self, model: nn.Module, accelerator: Any, engine: Any, *, qat: bool, check: bool, options: Mapping[str, Any]
    ) -> None:
        if "group" in options:
            raise RecipeError("`link_options` has a `group`, and the trainer gives its own. Leave it out.")
        is_ours = accelerator.is_main_process or not isinstance(engine, str)
        is_distributed = accelerator.num_processes > 1 or accelerator.is_fsdp2
        self.link = connect(engine if is_ours else None, group=dist.group.WORLD if is_distributed else None, **options)
        self.version = 0
        self._unchecked = check
        recipe = self.link.recipe
        try:
            if any(self.link._ranks.agree(any(each.hello.get("deterministic") for each in self.link._replicas))):
                raise RecipeError(
                    "Under deterministic inference, SGLang would give all completions of a prompt the same seed, and "
                    "GRPO would learn nothing. Start it without --enable-deterministic-inference."
                )
            if qat and (recipe.linear or recipe.moe):
                enable_qat(model, recipe)
        except BaseException:
            self.link.close()
            raise

    def sync(self, model: nn.Module, version: int) -> dict[str, float]:
        """Refits the engine, and the first time checks that it computes the model. Returns the metrics to log."""
        report = self.link.sync(model, version=version)
        self.version = version
        if self._unchecked:
            self.link.check(model)
            self._unchecked = False
        return {f"qrefit/{name}": value for name, value in report._metrics().items()}
