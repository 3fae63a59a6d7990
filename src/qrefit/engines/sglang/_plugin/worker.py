"""One scheduler's part: the receiver's adapter, and the steps that need the scheduler itself."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from qrefit._errors import SyncError
from qrefit._manifest.draft import PREFIX
from qrefit._manifest.entry import DRAFT
from qrefit._receiver import Blank, Receiver, explain_failed_load, repeat_in_place
from qrefit._receiver.census import bits
from qrefit._transaction import Rank
from qrefit._transaction.messages import (
    Begin,
    Continue,
    End,
    LoraDrop,
    LoraPart,
    LoraSwap,
    OnImage,
    Sleep,
    Suspend,
    Typed,
)
from qrefit._transport.wire import Message
from qrefit.engines.sglang._drafts import Draft
from qrefit.engines.sglang._plugin import internals
from qrefit.engines.sglang._plugin.cold_load import ColdLoad
from qrefit.engines.sglang._plugin.drafts import DraftLoad
from qrefit.engines.sglang._plugin.loras import Arrivals
from qrefit.engines.sglang._plugin.mending import scale_aliases
from qrefit.engines.sglang._settings import groups_hear_apart

# Not an attribute of the model, where the census would find it.
_WORKERS: dict[int, "Worker"] = {}
_REPLY_BYTES = 512


class _Adapter:
    """`prefix` is what a trainer puts before the names that this model's loader knows."""

    def __init__(self, runner: Any, model: Any, prefix: str = "") -> None:
        self._runner, self._prefix = runner, prefix
        self.model: Any = model

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with internals.load_context(self._runner), scale_aliases(self.model):
            self.model.load_weights((name.removeprefix(self._prefix), tensor) for name, tensor in tensors)

    def post_process(self, module: nn.Module) -> None:
        if (method := getattr(module, "quant_method", None)) is not None:
            with internals.load_context(self._runner):
                method.process_weights_after_loading(module)


def _blank_of(load: ColdLoad | DraftLoad) -> Blank:
    if load.blank is None:
        raise SyncError("SGLang loaded this model past qrefit's hook. Launch it without a special loader.")
    return load.blank


def gather(value: Any, group: Any) -> list[Any]:
    """Every rank's value."""
    values = [value] * torch.distributed.get_world_size(group)
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, group=group)
    return values


def collect(replies: list[Message], group: Any) -> str:
    """On the first rank, all ranks' replies as JSON. A short one takes a single hop, where a gather takes several."""
    dist, text = torch.distributed, json.dumps(replies).encode()
    first, *others = dist.get_process_group_ranks(group)
    if dist.get_rank() != first:
        framed = (len(text).to_bytes(8, "little") + text).ljust(_REPLY_BYTES)
        for piece in filter(None, (framed[:_REPLY_BYTES], framed[_REPLY_BYTES:])):
            dist.send(torch.frombuffer(bytearray(piece), dtype=torch.uint8), first, group)
        return "[]"
    texts, heads = [text], [bytearray(_REPLY_BYTES) for _ in others]

    def receive(into: bytearray, rank: int) -> Any:
        return dist.irecv(torch.frombuffer(into, dtype=torch.uint8), rank, group)

    for rank, head, arrival in zip(others, heads, list(map(receive, heads, others)), strict=True):
        arrival.wait()
        size = int.from_bytes(head[:8], "little")
        if rest := bytearray(max(8 + size - _REPLY_BYTES, 0)):
            receive(rest, rank).wait()
        texts.append(bytes(head + rest)[8 : 8 + size])
    return f"[{b','.join(texts).decode()}]"


def explain_failure(runner: Any, load: ColdLoad) -> None:
    """SGLang's assertions name no tensor. Raises RecipeError if a guard finds the one that the cold load failed on."""
    if load.blank is not None:
        explain_failed_load(_Adapter(runner, load.blank.modules[""]), load.blank, load.manifest, load.dialect)


class Worker(Rank):
    """A rank that can also stop its scheduler. The scheduler is made after the model, so it is set later."""

    scheduler: Any = None

    def __init__(self, runner: Any, receiver: Receiver) -> None:
        super().__init__(receiver, self._flush_cache)
        self._runner = runner
        self._apart = groups_hear_apart(runner.server_args)
        self._placement: list[list[int]] | None = None  # Of the experts, as the receiver has learned it.
        self._arrivals = Arrivals(runner)
        self.draft_runners: list[Any] = []

    @classmethod
    def attach(cls, runner: Any, load: ColdLoad, draft: Draft | None) -> None:
        everyone = functools.partial(gather, group=internals.rank_group())
        adapter, manifest = _Adapter(runner, runner.model), draft.added_to(load.manifest) if draft else load.manifest
        receiver = Receiver(adapter, _blank_of(load), manifest, load.dialect, load.scales, gather=everyone)
        if draft and draft.why_frozen:
            receiver.notices.add("No sync refits this engine's draft, since {}.", draft.why_frozen)
        _WORKERS[id(runner.model)] = cls(runner, receiver)

    def add_draft(self, runner: Any, load: DraftLoad) -> None:
        self.receiver.add_draft(_Adapter(runner, runner.model, PREFIX), _blank_of(load))
        self.draft_runners.append(runner)

    def learn_ahead(self) -> None:
        self._follow_experts()
        super().learn_ahead()

    def handle_all(self, texts: list[bytes]) -> list[Message]:
        """The replies to these steps, up to the first error."""
        replies = []
        for text in texts:
            replies.append(self.handle(json.loads(text)))
            if "error" in replies[-1]:
                break
        return replies

    def take_step(self, step: Typed) -> Message | None:
        match step:
            case Suspend():
                self._suspend()
                return None
            case Continue():
                self._continue(step)
                return None
            case LoraPart() | LoraSwap() | LoraDrop():
                self._on_lora(step)
                return None
            case Begin() | OnImage(action="open"):
                internals.hold_experts(self._runner, held=True)
                # A pass that still runs may be moving experts, or holding Marlin's locks, which a rollback copy has.
                self._await_passes()
                self._follow_experts()
            case Sleep():
                self._follow_experts()
            case End():
                internals.hold_experts(self._runner, held=False)
        return super().take_step(step)

    def _on_lora(self, step: LoraPart | LoraSwap | LoraDrop) -> None:
        if isinstance(step, LoraPart):
            self._arrivals.add(step.attempt, self._pushed_bytes(step, step.nbytes))
        elif isinstance(step, LoraSwap):
            self._arrivals.load(step)
        elif step.ids:
            self._await_passes()
            internals.unload_loras(self._runner, step.ids)

    def _follow_experts(self) -> None:
        """EPLB moves experts between ranks, and the loader puts each where it now belongs."""
        before, self._placement = self._placement, internals.expert_placement(self._runner)
        if before and self._placement and before != self._placement:
            pairs = enumerate(zip(before, self._placement, strict=True))
            moved = tuple(f".{number}" for number, (old, new) in pairs if old != new)
            self.receiver.forget([name for name in self.receiver.manifest.layers if name.endswith((*moved, DRAFT))])

    def _flush_cache(self) -> None:
        if not internals.flush_cache(self.scheduler):
            raise SyncError("SGLang refused to flush its prefix cache, since requests still hold parts of it.")

    def _on_hello(self) -> Message:
        if dead := internals.dead_hooks():
            raise SyncError(f"qrefit's hook on {dead[0]} is not live.")
        for runner in (self._runner, *self.draft_runners):
            if reason := internals.refusal(runner):
                raise SyncError(f"SGLang cannot replace this model's weights: {reason}")
        return super()._on_hello()

    def _on_begin(self, step: Begin) -> Message:
        reply = super()._on_begin(step)
        if internals.ends_a_pipeline():
            self._require_tied_head()
        return reply

    def _require_tied_head(self) -> None:
        manifest = self.receiver.manifest
        heads = {origin for copy, origin in manifest.origins.items() if "head" in copy}
        for index, entry in enumerate(manifest.entries):
            if entry.name in heads and not entry.frozen and index not in self.receiver.share():
                raise SyncError(
                    f"The model's head is tied to {entry.name}, and SGLang's loader does not write that in the last "
                    "pipeline stage, so the head would hold no weights. Launch it without pp_size."
                )

    def _suspend(self) -> None:
        (internals.idle if self._apart else internals.suspend)(self.scheduler)
        self._await_passes()
        internals.await_cache_copies(self.scheduler)

    def _await_passes(self) -> None:
        if self.receiver.device.type == "cuda":
            torch.cuda.synchronize(self.receiver.device)  # A forward pass may still run on another stream.

    def regather(self) -> None:
        """Repeats SGLang's copies of other ranks' weights, and a draft's of the head. All ranks call it, or none."""
        for runner in (self._runner, *self.draft_runners):
            with torch.no_grad(), internals.load_context(runner):
                for module, gather_again in internals.gathered_weights(runner):
                    repeat_in_place(module, gather_again)
        if self.draft_runners and (heads := internals.head_rows(self.scheduler)):
            copy, head, rows = heads
            bits(copy).copy_(bits(head)[rows])
        self.receiver.wait()

    def _continue(self, step: Continue) -> None:
        self.regather()  # The one step that all ranks take after any attempt, whichever of them failed in it.
        if step.version is not None:
            internals.record_version(self.scheduler, str(step.version))
        internals.stop_idling(self.scheduler)
        if step.run:
            internals.proceed(self.scheduler)


def newest_worker() -> Worker:
    """That of the model which this process has loaded last. SGLang loads a draft after its model."""
    return next(reversed(_WORKERS.values()))


def worker_of(model: nn.Module) -> Worker:
    if id(model) not in _WORKERS:
        raise SyncError("qrefit's hooks did not see this rank load its model.")
    return _WORKERS[id(model)]
