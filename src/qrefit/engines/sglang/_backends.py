"""Which of SGLang's kernels serve a manifest on a target, and which of them a refit can rebuild."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from qrefit._dialects.gpt_oss import own_dialect
from qrefit._dialects.sglang import mixes_fp8_and_mxfp4
from qrefit._errors import RecipeError
from qrefit._formats import FORMATS
from qrefit._manifest import Entry, Manifest
from qrefit._recipe import Recipe
from qrefit._recipe.activations import FLOAT_SCALES, SETTINGS, TOKEN_SCALES, Activations, Rounding, joined
from qrefit.engines.sglang._routing import Routing
from qrefit.engines.sglang._settings import serves_lora
from qrefit.engines.sglang._splits import ROW_PARALLEL, expert_parallel_size, expert_ways, leaf_of, shard_shape
from qrefit.engines.sglang._target import Target

MOE = "moe_runner_backend"
FP8_GEMM = "fp8_gemm_runner_backend"
FP4_GEMM = "fp4_gemm_runner_backend"
TRTLLM = ("flashinfer_trtllm", "flashinfer_trtllm_routed")
# With these dispatchers SGLang picks DeepGEMM for FP8 experts by itself.
DEEPEP_LIKE = ("deepep", "mooncake", "nixl")
PER_TOKEN_SWITCH = "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION"
NOUNS = {"linear": "layers", "expert": "experts"}


@dataclass(frozen=True)
class Case:
    """One kind of layer, dense or routed, as it is to be served."""

    target: Target
    dispatcher: str
    mxfp8_as_fp8: bool
    activations: bool
    suits_deep_gemm: bool  # It needs BF16, and shapes that its kernels take.

    def deep_gemm(self, *families: int) -> tuple[str, ...]:
        return ("deep_gemm",) if self.target.deep_gemm and self.suits_deep_gemm and self.on(*families) else ()

    def on(self, *families: int) -> bool:
        return self.target.family in families

    def only(self, families: tuple[int, ...], *names: str) -> tuple[str, ...]:
        return names if self.on(*families) else ()


@dataclass(frozen=True)
class Offer:
    """The back ends that can serve one kind of layer, and the argument that chooses among them."""

    argument: str
    refittable: tuple[str, ...]
    default: str | None = None  # None leaves the choice to SGLang.
    weight_only: tuple[str | None, ...] = ()  # Those that leave activations alone.
    fallback: str | None = None  # Takes the place of SGLang's own choice, where that could be one that misroutes.


def _need(case: Case, what: str, sm: int, remedy: str) -> None:
    if case.target.sm < sm:
        raise RecipeError(f"{case.target} cannot run {what}: that needs SM{sm} or later. {remedy}")


def _pinned(case: Case, refittable: tuple[str, ...]) -> str | None:
    # On SM110 and SM120 DeepGEMM has kernels in some builds only, so there it is the user's to choose.
    return "deep_gemm" if "deep_gemm" in refittable and case.on(9, 10) else None


def _plain_experts(case: Case) -> Offer:
    old = ("triton_kernel",) if case.target.old else ()
    return Offer(MOE, ("triton", "deep_gemm", "flashinfer_cutlass", *TRTLLM, *old), fallback="triton")


def _fp8_dense(case: Case) -> Offer:
    _need(case, "FP8 layers", 80, "Use linear=None.")
    names = (
        *case.deep_gemm(9, 10, 12),
        "triton",
        *case.only((9,), "flashinfer_deepgemm"),
        *case.only((10,), "flashinfer_trtllm"),
        *case.only((10, 11, 12), "flashinfer_cutlass"),
        *case.only((9, 10, 12) if case.target.old else (12,), "cutlass"),
    )
    # Without FP8 tensor cores SGLang takes Marlin, whatever is asked for.
    return Offer(FP8_GEMM, names, _pinned(case, names), (None, *names) if case.target.sm < 89 else ())


def _fp8_experts(case: Case) -> Offer:
    _need(case, "FP8 experts", 89, "Use moe=None, or moe='nvfp4'.")
    # 0.5.12 makes Blackwell's packed scales only in its DeepEP layer, and asserts elsewhere.
    packs = not case.target.old or case.dispatcher in DEEPEP_LIKE
    deep_gemm = case.deep_gemm(9, 10, 12) if packs else case.deep_gemm(9)
    names = (*deep_gemm, "triton", *case.only((9, 10, 12), "cutlass"), *case.only((10,), *TRTLLM))
    return Offer(MOE, names, _pinned(case, names), fallback="triton")


def _mxfp8_dense(case: Case) -> Offer:
    _need(case, "MXFP8 layers", 89, "Use linear='fp8', or linear=None.")
    if case.mxfp8_as_fp8:
        return Offer(FP8_GEMM, ("triton",), "triton")
    names = ("flashinfer_cutlass", *case.only((10,), "flashinfer_trtllm"))
    if case.target.old:
        return Offer(FP8_GEMM, ("triton", *names))
    names = (*case.deep_gemm(10), *names, *case.only((10,), "flashinfer_cutedsl"))
    return Offer(FP8_GEMM, names, _pinned(case, names))


def _mxfp8_experts(case: Case) -> Offer:
    _need(case, "MXFP8 experts", 89, "Use moe=None, or moe='nvfp4'.")
    if case.mxfp8_as_fp8:
        return Offer(MOE, ("triton",), "triton")
    names = (*(() if case.target.old else case.deep_gemm(10)), *TRTLLM, "cutlass")
    return Offer(MOE, names, names[0])


def _refuse_old_mxfp4(case: Case) -> None:
    if case.target.old:
        raise RecipeError(
            f"SGLang {case.target.version} cannot load MXFP4 weights. Use SGLang 1.0.1, or another format."
        )


def _mxfp4_dense(case: Case) -> Offer:
    _refuse_old_mxfp4(case)
    _need(case, "dense MXFP4 layers", 80, "Use linear=None.")
    return Offer(FP4_GEMM, ("marlin",), weight_only=(None, "marlin"))


def _mxfp4_experts(case: Case) -> Offer:
    _refuse_old_mxfp4(case)
    names = (*case.deep_gemm(10), *case.only((12,), "flashinfer_mxfp4"), *case.only((9, 10, 12), "marlin"), "triton")
    default = "marlin" if "marlin" in names and not case.activations else names[0]
    return Offer(MOE, names, None if default == "triton" else default, (None, "triton", "marlin"))


def _gpt_oss_experts(target: Target) -> Offer:
    if target.family not in (9, 10, 12):
        raise RecipeError(f"gpt-oss's MXFP4 experts need Marlin, which {target} lacks for them. Leave `moe` out.")
    return Offer(MOE, ("marlin",), "marlin", ("marlin",))


def _mxfp4_beside_fp8(case: Case) -> Offer:
    """These experts go through SGLang's FP8 method, which has other kernels for them than its MXFP4 method has."""
    names = (*case.deep_gemm(10), *case.only((9, 12), "marlin"))
    if not names:
        raise RecipeError(f"{case.target} has no kernel for MXFP4 experts beside FP8 layers. Use linear=None.")
    return Offer(MOE, names, names[0], ("marlin",))


def _need_nvfp4(case: Case, what: str) -> None:
    has_marlin = case.target.since("0.5.13")
    remedy = "Use a GPU." if has_marlin else "Use a later SGLang, which runs it weight-only from SM80 on."
    _need(case, what, 80 if has_marlin else 100, remedy)
    if not has_marlin and not case.activations:
        raise RecipeError("SGLang 0.5.12 has no weight-only NVFP4. Use activations=True, or a later SGLang.")


def _nvfp4_others(case: Case) -> tuple[str, ...]:
    """The back ends that only some releases have."""
    return ("cutlass",) * (not case.target.since("0.5.16")) + ("marlin",) * case.target.since("0.5.13")


def _nvfp4_dense(case: Case) -> Offer:
    _need_nvfp4(case, "NVFP4 layers")
    if case.target.sm < 100 or not case.activations:
        return Offer(FP4_GEMM, ("marlin",), weight_only=(None, "marlin"))
    names = ("flashinfer_cutlass", "flashinfer_cudnn", *case.only((10,), "flashinfer_cutedsl", "flashinfer_trtllm"))
    return Offer(FP4_GEMM, (*names, *_nvfp4_others(case)), weight_only=("marlin",))


def _nvfp4_experts(case: Case) -> Offer:
    _need_nvfp4(case, "NVFP4 experts")
    if case.target.sm < 100:
        return Offer(MOE, ("marlin",), weight_only=(None, "marlin"))
    if not case.activations:  # The others would quantize activations, with scales that nobody sends.
        return Offer(MOE, ("marlin",), "marlin", ("marlin",))
    names = (*case.only((10,), *TRTLLM), "flashinfer_cutlass", *_nvfp4_others(case))
    return Offer(MOE, names, weight_only=("marlin",), fallback="flashinfer_cutlass")


def _int4_dense(case: Case) -> Offer:
    _need(case, "INT4 layers", 80, "Use linear=None.")
    return Offer("", (), weight_only=(None,))  # Always Marlin: no argument has a say.


def _int4_experts(case: Case) -> Offer:
    _need(case, "INT4 experts", 80, "Use a GPU.")
    names = ("marlin", "triton") if case.target.since("0.5.19") else ("marlin",)
    return Offer(MOE, names, "triton" if "triton" in names and case.on(10) else "marlin", names)


OFFERS: dict[tuple[str, str | None], Callable[[Case], Offer]] = {
    ("expert", None): _plain_experts,
    ("linear", "fp8"): _fp8_dense,
    ("expert", "fp8"): _fp8_experts,
    ("linear", "mxfp8"): _mxfp8_dense,
    ("expert", "mxfp8"): _mxfp8_experts,
    ("linear", "mxfp4"): _mxfp4_dense,
    ("expert", "mxfp4"): _mxfp4_experts,
    ("linear", "nvfp4"): _nvfp4_dense,
    ("expert", "nvfp4"): _nvfp4_experts,
    ("linear", "int4"): _int4_dense,
    ("expert", "int4"): _int4_experts,
}


@dataclass(frozen=True)
class Backends:
    """The back ends that were chosen, and what follows from them."""

    arguments: dict[str, Any]
    mxfp8_as_fp8: bool
    weight_only: tuple[str, ...]
    rounds_fp8_scales: bool  # The engine requantizes block FP8 to scales that are powers of two.
    rounding: dict[str, Rounding]  # What the kernels do with activations, by the recipe's `linear` and `moe`.

    def activations(self, recipe: Recipe) -> Activations:
        """The value under which QAT follows these kernels."""
        # Under its default rule FP8 has float scales anyway.
        plain = "fp8" in (recipe.linear, recipe.moe) and not self.mxfp8_as_fp8 and recipe._rule("fp8") == "amax"
        rounding = {key: bool(value) if plain else value for key, value in self.rounding.items()}
        return joined(rounding) if rounding else recipe.activations


def choose_backends(manifest: Manifest, target: Target, server_args: Mapping[str, Any]) -> Backends:
    """Keeps the user's back ends or refuses them, and fills in the rest."""
    kinds: dict[tuple[str, str | None], list[Entry]] = {}
    for entry in manifest.entries:
        if (kind := (entry.role, entry.format and FORMATS[entry.format].family)) in OFFERS:
            kinds.setdefault(kind, []).append(entry)
    formats = {format for _, format in kinds}
    # SGLang has native MXFP8 layers on all of Blackwell, and native MXFP8 experts on SM100 alone.
    native = "mxfp8" not in formats or target.family == 10 or (target.family > 10 and ("expert", "mxfp8") not in kinds)
    dispatcher = server_args.get("moe_a2a_backend") or "none"
    if "megamoe" in dispatcher:
        raise RecipeError(
            f"moe_a2a_backend={dispatcher!r} cannot be refitted: it keeps copies of the experts that SGLang cannot "
            "rebuild. Use 'deepep', or leave it out."
        )
    if any(role == "expert" and format for role, format in kinds):
        kinds.pop(("expert", None), None)  # One argument serves all experts, and the quantized ones decide.

    arguments: dict[str, Any] = {}
    rounding: dict[str, Rounding] = {}
    weight_only, rounds = set(), False
    for (role, format), members in kinds.items():
        suits = _suit_deep_gemm(members, target, server_args)
        case = Case(target, dispatcher, not native, bool(manifest.recipe.activations), suits)
        offer = OFFERS[role, format](case)
        if role == "expert" and mixes_fp8_and_mxfp4(manifest):
            offer = _mxfp4_beside_fp8(case)
        if role == "expert" and own_dialect(manifest):
            offer = _gpt_oss_experts(target)
        if role == "expert":
            offer = _routed_rightly(offer, Routing.of(manifest), server_args, target)
            offer = _with_lora(offer, format, target) if _adapts_experts(server_args) else offer
        if per_token := (role, format) == ("expert", "nvfp4") and _scales_tokens(manifest.recipe, offer):
            offer = _with_token_scales(offer, target)
        what = f"{format} {NOUNS[role]} with {target}" if format else "unquantized experts"
        backend = _select(offer, server_args, what, target)
        if backend is not None:
            arguments[offer.argument] = backend
        requantizes = format == "fp8" and _is_blackwells_deep_gemm(backend, role, target, dispatcher)
        rounds |= requantizes
        if format and backend in offer.weight_only:
            weight_only.add(format)
            rounding[SETTINGS[role]] = False
        elif per_token:
            rounding[SETTINGS[role]] = TOKEN_SCALES
        elif format:
            on_block_fp8_kernel = format == "fp8" or (format == "mxfp8" and not native)
            rounding[SETTINGS[role]] = FLOAT_SCALES if on_block_fp8_kernel and not requantizes else True
        if (role, format) == ("expert", "mxfp4") and backend in (None, "triton"):
            remedy = " Leave out moe_runner_backend, or use 'marlin'." if "marlin" in offer.refittable else ""
            warnings.warn(
                f"{target} expands MXFP4 experts to BF16 with this back end: the values are MXFP4's, but no memory is "
                f"saved and no FP4 kernel runs.{remedy}",
                stacklevel=3,
            )
    return Backends(arguments, not native, tuple(sorted(weight_only)), rounds, rounding)


def _is_blackwells_deep_gemm(backend: str | None, role: str, target: Target, dispatcher: str) -> bool:
    """Whether block FP8 runs on the one kernel whose scales are powers of two, for weights and activations alike."""
    if not target.deep_gemm or target.family < 10:
        return False
    implied = target.family == 10 if role == "linear" else dispatcher in DEEPEP_LIKE
    return backend == "deep_gemm" or (backend is None and implied)


def _routed_rightly(offer: Offer, routing: Routing, server_args: Mapping[str, Any], target: Target) -> Offer:
    """The offer without the back ends that would compute another model. It is an error to have chosen one."""
    faults = routing.faults(target)
    names = tuple(name for name in offer.refittable if name not in faults)
    if not names:
        routing.require_right(offer.refittable[0], target, "It has no other back end for them. Use another format.")
    routing.require_right(server_args.get(MOE), target, f"Leave it out, or use {' or '.join(map(repr, names))}.")
    default = names[0] if offer.default in faults else offer.default
    picks_trtllm = target.family == 10 and server_args.get("moe_a2a_backend") in (None, "none")
    if default is None and picks_trtllm and "flashinfer_trtllm" in faults:
        default = offer.fallback
    return replace(offer, refittable=names, default=default)


def _scales_tokens(recipe: Recipe, offer: Offer) -> bool:
    """Whether the recipe asks for it, or SGLang's own switch does. Marlin leaves activations alone either way."""
    switched = os.environ.get(PER_TOKEN_SWITCH, "").lower() in ("1", "true", "yes", "y")
    return offer.refittable != ("marlin",) and (switched or recipe._rounding("expert") == TOKEN_SCALES)


def _with_token_scales(offer: Offer, target: Target) -> Offer:
    names = tuple(name for name in offer.refittable if name in TRTLLM and target.since("0.5.13"))
    if not names:
        raise RecipeError(
            f"NVFP4's token_scales need TRT-LLM's kernel, on SM100 and from SGLang 0.5.13 on, which {target} does not "
            f"have for this model. Use activations=True, and leave {PER_TOKEN_SWITCH} unset."
        )
    return replace(offer, refittable=(*names, "marlin"), default=names[0])


def _adapts_experts(server_args: Mapping[str, Any]) -> bool:
    """Whether SGLang will give its experts LoRA, as it does if any layer of a feed-forward block has it."""
    targets = server_args.get("lora_target_modules") or ["all"]
    named = " ".join([targets] if isinstance(targets, str) else map(str, targets))
    return serves_lora(server_args) and any(word in named for word in ("all", "gate", "up_proj", "down_proj"))


def _with_lora(offer: Offer, format: str | None, target: Target) -> Offer:
    """Only Triton's and Marlin's kernels take adapters, and not in every format."""
    names = tuple(name for name in ("marlin", "triton") if name in offer.refittable)
    if not names or format == "mxfp4" or (format == "nvfp4" and not target.since("0.5.16")):
        raise RecipeError(f"SGLang cannot add LoRA to {format} experts here. Keep them out of lora_target_modules.")
    return replace(offer, refittable=names, default=names[0])


def _suit_deep_gemm(entries: list[Entry], target: Target, server_args: Mapping[str, Any]) -> bool:
    if any(entry.dtype is not torch.bfloat16 for entry in entries):
        return False
    if entries[0].role != "expert":
        return True  # SGLang gives a dense layer of an odd shape to another kernel by itself.
    ways = expert_ways(server_args)
    if any(size % 128 for entry in entries for size in shard_shape(entry, ways)):
        return False
    if not target.old or server_args.get("moe_a2a_backend") in DEEPEP_LIKE:
        return True  # With those dispatchers DeepGEMM is SGLang's own choice.
    # 0.5.12's activation kernel takes four scales at a time, and needs a thread, of eight columns, for each expert.
    ranks = expert_parallel_size(server_args)
    sizes = ((shard_shape(entry, ways)[1], entry.count // ranks) for entry in entries if leaf_of(entry) in ROW_PARALLEL)
    return all(width % 512 == 0 and experts <= min(width // 8, 256) for width, experts in sizes)


def _select(offer: Offer, server_args: Mapping[str, Any], what: str, target: Target) -> str | None:
    chosen = server_args.get(offer.argument)
    if chosen in (None, "auto"):
        return offer.default
    if chosen in offer.refittable:
        return chosen
    switched_off = chosen == "deep_gemm" and target.family >= 9 and not target.deep_gemm
    reason = " (DeepGEMM is switched off or not installed)" if switched_off else ""
    raise RecipeError(
        f"{offer.argument}={chosen!r} cannot serve and refit this model's {what}{reason}. "
        f"Leave it out, or use {' or '.join(map(repr, offer.refittable))}."
    )
