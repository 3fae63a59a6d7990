"""How a model routes tokens to experts, and which of SGLang's back ends would route them otherwise.

Most back ends take the weights that the model's own router gives. FlashInfer's have assumptions, which SGLang does not
always check.
"""

from dataclasses import dataclass

from qrefit._errors import RecipeError
from qrefit._manifest import Manifest
from qrefit._manifest.architecture import text_setting
from qrefit.engines.sglang._target import Target

# The families whose files in 0.5.12 tell TRT-LLM a routing method that is theirs, if they renormalize.
_SOFTMAX_FAMILIES = {"qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe", "sdar_moe"}
_SIGMOID_FAMILIES = {"deepseek_v3", "deepseek_v32", "glm4_moe", "glm4v_moe", "glm_moe_dsa", "nemotron_h"}
_SIGMOID_FAMILIES |= {"kimi_k2", "kimi_k25"}


@dataclass(frozen=True)
class Routing:
    """What a model does with its router's scores."""

    model_type: str  # Empty if it has no experts.
    renormalizes: bool  # The chosen experts' weights are made to add up to one.
    biased: bool  # A learned bias shifts the choice, as in DeepSeek-V3.
    scaled: bool  # The routed experts' sum is multiplied by a constant.

    @classmethod
    def of(cls, manifest: Manifest) -> "Routing":
        config = manifest.config or {}
        if not any(entry.role == "expert" for entry in manifest.entries):
            return cls("", renormalizes=True, biased=False, scaled=False)
        return cls(
            model_type=str(config.get("model_type")),
            renormalizes=bool(text_setting(config, "norm_topk_prob", True)),
            biased=any(entry.name.endswith(".e_score_correction_bias") for entry in manifest.entries),
            scaled=text_setting(config, "routed_scaling_factor", None) not in (None, 1),
        )

    def faults(self, target: Target) -> dict[str, str]:
        """The back ends that would compute another model, each with the reason."""
        faults: dict[str, str] = {}
        if not self.model_type:
            return faults
        if target.old and not (self.renormalizes and self._is_known_to_trtllm):
            faults["flashinfer_trtllm"] = "it routes tokens by a fixed rule that is not this model's"
        if not self.renormalizes and not self.biased:
            faults["flashinfer_trtllm_routed"] = "without norm_topk_prob it weights experts by the router's raw logits"
        if self.model_type.startswith("llama4"):
            names = ("deep_gemm", "cutlass", *("marlin",) * target.old)
            faults |= dict.fromkeys(names, "it weights an expert's output, where this model weights its input")
        if target.family != 12:
            faults["flashinfer_mxfp4"] = "it computes gpt-oss's activation, on gate and up rows in gpt-oss's order"
        elif self.scaled:
            faults["flashinfer_mxfp4"] = "it leaves out the model's routed_scaling_factor"
        return faults

    def require_right(self, backend: object, target: Target, remedy: str) -> None:
        """Raises if this value of `moe_runner_backend` is among the faults."""
        if fault := self.faults(target).get(str(backend)):
            raise RecipeError(
                f"With moe_runner_backend={backend!r}, {target} would serve another model than this one: {fault}. "
                + remedy
            )

    @property
    def _is_known_to_trtllm(self) -> bool:
        return self.model_type.removesuffix("_text") in (_SIGMOID_FAMILIES if self.biased else _SOFTMAX_FAMILIES)
