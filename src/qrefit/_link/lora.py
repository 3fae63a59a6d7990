"""`Link.sync_lora`: gives every engine an adapter, in parts that its front end passes on to the ranks."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import safetensors.torch
import torch
import xxhash

from qrefit._errors import QrefitError, SyncError
from qrefit._link.replica import Replica, result_of
from qrefit._manifest import Manifest
from qrefit._sharded.ranks import Ranks
from qrefit._transaction import messages as m
from qrefit._transport.threads import in_background
from qrefit._weights import model_of
from qrefit._weights.lora import Lora, live_layers, read_lora
from qrefit._weights.scales import QAT

_PART_BYTES = 64 << 20


def serves_lora(replicas: Sequence[Replica]) -> bool:
    return any(replica.hello.get("lora") for replica in replicas)


def refuse_merging(weights: Any, replicas: Sequence[Replica]) -> None:
    """A sync merges a model's adapter. An engine that also served it would apply it twice."""
    if serves_lora(replicas) and live_layers(weights):
        raise SyncError(
            "The engine serves adapters, and this model's would be merged into its weights. Nothing changed. For the "
            "base alone, make this call inside `with model.disable_adapter():`. For the adapter, use sync_lora."
        )


def _parts(lora: Lora, limit: int) -> Iterator[bytes]:
    part: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in lora.tensors.items():
        if part and size + tensor.nbytes > limit:
            yield safetensors.torch.save(part)
            part, size = {}, 0
        part[name] = tensor
        size += tensor.nbytes + 2 * len(name) + 128  # With its line in the header.
    yield safetensors.torch.save(part)


def _send(replica: Replica, lora: Lora, name: str) -> None:
    upload, limit = uuid.uuid4().hex, min(_PART_BYTES, replica.hello["ranks"][0]["max_payload"] // 2)
    for number, part in enumerate(_parts(lora, limit)):
        replica.call(m.LoraPart(attempt=upload, number=number, nbytes=len(part)), part)
    replica.call(m.LoraSwap(attempt=upload, name=name, config=lora.config, tensors=len(lora.tensors)))


def _send_all(replicas: Sequence[Replica], lora: Lora, name: str) -> None:
    """An engine that fails keeps its adapter, and the others take the new one."""
    remote = {
        each: in_background("qrefit-lora", partial(_send, each, lora, name)) for each in replicas if each.is_remote
    }
    failures = []
    for replica in replicas:
        try:
            result_of(remote[replica]) if replica in remote else _send(replica, lora, name)
        except SyncError as error:
            failures.append(f"{replica.endpoint.name} did not take the adapter {name!r}: {error}")
    if failures:
        raise SyncError(" ".join(failures) + (" The other engines did." if len(failures) < len(replicas) else ""))


def send_lora(
    weights: Any, name: str, alpha: float | None, manifest: Manifest, ranks: Ranks, replicas: Sequence[Replica]
) -> None:
    """A collective call. Every rank must have, or gather, all of the adapter."""
    lora = None
    with ranks.guard():
        for replica in replicas:
            if not replica.hello.get("lora"):
                raise SyncError(
                    f"{replica.endpoint.name} serves no adapters. Launch SGLang with enable_lora, or give the PEFT "
                    "model to sync, which merges its adapter."
                )
        if getattr(getattr(model_of(weights), QAT, None), "merges_lora", False):
            raise QrefitError(
                "QAT rounds the merged weight, and the engine adds the adapter to the rounded one. "
                "Call enable_qat(model, link.recipe, merge_lora=False)."
            )
    ranks.vote()
    with ranks.guard():
        lora = read_lora(weights, manifest, alpha)
    outlines = ranks.agree(lora and (lora.config, xxhash.xxh3_64_hexdigest(" ".join(sorted(lora.tensors)).encode())))
    with ranks.guard(), ranks.away():
        if lora is None or any(outline != outlines[0] for outline in outlines):
            raise QrefitError("The ranks give different parts of the adapter. Give each all of it, or its DTensors.")
        _send_all(replicas, lora, name)
    ranks.meet()
    ranks.vote()
