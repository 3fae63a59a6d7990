"""vLLM's own cold load, with the blank state recorded first, and the tensors of a `ColdLoad`."""

import time
from dataclasses import replace
from typing import Any

import vllm
from torch import nn
from vllm.model_executor.model_loader import DefaultModelLoader

from qrefit._receiver import Blank
from qrefit.engines._vllm.cold_load import ColdLoad, Named
from qrefit.engines._vllm.internals import derived, kernels, worker
from qrefit.engines._vllm.settings import Settings
from qrefit.engines._vllm.unsupported import refuse_configuration, refuse_environment


class Loader(DefaultModelLoader):
    """What `load_format="qrefit"` stands for."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="auto", model_loader_extra_config={}))
        self._settings = Settings.from_json(load_config.model_loader_extra_config)
        self._cold = ColdLoad(self._settings)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        refuse_environment(vllm.envs)
        refuse_configuration(vllm_config)
        kernels.keep_fp8_weights(self._settings.recipe)
        # The manifest has one tensor for both, as a trainer has.
        if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
            model_config.word_embeddings_untied_by_checkpoint = False
            model_config.hf_config.tie_word_embeddings = model_config.hf_text_config.tie_word_embeddings = True
        self._vllm_config = vllm_config
        return super().load_model(vllm_config, model_config, prefix)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Named:
        return self._cold.tensors(next(model.parameters()).device)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        blank = Blank(model)
        derived.follow(blank, self._vllm_config)
        worker.expect(model, worker.Loaded(self._vllm_config, blank, self._cold))
        self.counter_before_loading_weights = time.perf_counter()  # vLLM starts this clock as it opens a file.
        super().load_weights(model, model_config)
