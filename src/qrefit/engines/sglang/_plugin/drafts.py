"""A draft inside the engine: SGLang's own cold load of it, with the blank state recorded first."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from qrefit._manifest.entry import DRAFT
from qrefit._receiver import Blank
from qrefit.engines.sglang._configuration import QUANTIZATION
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.cold_load import from_disk
from qrefit.engines.sglang._settings import KEY


def configure(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """A hook on SGLang's reading of a configuration. It would give a draft the quantization that is the model's."""
    if kwargs.get("is_draft_model") and KEY in (overrides := json.loads(kwargs.get("model_override_args") or "{}")):
        overrides.pop(QUANTIZATION, None)
        if overrides.pop(KEY).get("wide_draft"):
            overrides[QUANTIZATION] = None
        kwargs |= {"model_override_args": json.dumps(overrides), "quantization": None}
    original(config, *args, **kwargs)


class DraftLoad:
    """The start-up of one draft model. `name` is the one under which its modules are told from the model's."""

    def __init__(self, number: int) -> None:
        self.name = f"{DRAFT}_{number}" if number else DRAFT
        self.blank: Blank | None = None

    def loader(self, load_config: Any) -> Any:
        """It reads the checkpoint even where the model starts on dummy weights, since no sync need bring a draft."""
        loader = internals.default_loader()(from_disk(load_config))
        stock_weights = loader._get_all_weights

        def weights(model_config: Any, model: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
            self.blank = Blank(nn.ModuleDict({self.name: model}))
            return stock_weights(model_config, model)

        loader._get_all_weights = weights
        return loader
