"""A rank's shards of a Megatron-Core model, as parts of the checkpoint's tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest, naming
from qrefit._manifest.entry import EXPERT
from qrefit._qat.megatron import internals, layouts, matching
from qrefit._qat.megatron.internals import Linear
from qrefit._qat.megatron.layouts import Stretch
from qrefit._sharded.norms import zero_centred
from qrefit._sharded.placement import Local
from qrefit._storage import PLAIN, values_of
from qrefit._weights.scales import OWNER, Owner

_STREAM = "send your bridge's stream of whole tensors on a plain link, one made without `group`"


class Stage:
    """What one rank holds of a Megatron model: the parameters and persistent buffers of its pipeline chunks.

    Making one involves no other rank, and refuses any tensor that has no place in the checkpoint.
    """

    def __init__(self, model: Any, manifest: Manifest) -> None:
        self._chunks, self._manifest = internals.chunks_of(model), manifest
        self._found: list[tuple[str, Local]] = []
        self._shifts: dict[str, int] = {}  # What to add to a norm's gain for the checkpoint's convention.
        self._stretches: dict[object, list[list[Stretch]]] = {}
        layers = matching.local_layers(self._chunks)
        inners = [internals.unwrapped(chunk) for chunk in self._chunks]
        models: list[Any] = [getattr(inner, "language_model", inner) for inner in inners]
        self._paths = self._tensors(inners)
        self._unplaced = dict(self._paths)
        for tensor, path in self._paths.items():
            if type(tensor) not in PLAIN:
                raise self._refusal(tensor, f"it is a {type(tensor).__name__}, sharded or quantized by something else")
            values_of(tensor, path)
        numbered = matching.by_layer(manifest.own, models[0].config.num_layers)
        # The module that holds the checkpoint's layers, such as `model` or `model.language_model`.
        trunk = next((e.layer for named in numbered.values() for e in named.values()), "").rpartition(".layers.")[0]
        for layer in layers:
            internals.check_layout(layer.config, _STREAM)
            self._add_layer(layer, f"{trunk}.layers.{layer.number}.")
        for each in models:
            self._add_ends(each, trunk)
            if manifest.draft:
                self._add_draft(each, trunk)
        if self._unplaced:
            raise self._refusal(next(iter(self._unplaced)), "qrefit does not know its place in the checkpoint")
        owners = {owner for inner in inners if (owner := vars(inner).get(OWNER)) is not None and owner.sites}
        if len(owners) > 1:
            raise QrefitError("These chunks have separate activation scales. Give enable_qat all of them in one call.")
        self.scales: Owner | None = next(iter(owners), None)

    def read(self) -> list[tuple[str, Local]]:
        """The parts, with their current values. A collective call if the optimizer has yet to gather them."""
        for chunk in self._chunks:
            internals.await_chunk(chunk)
        return [
            (name, local._replace(tensor=local.tensor.float() + self._shifts[name]) if name in self._shifts else local)
            for name, local in self._found
        ]

    def _tensors(self, inners: Iterable[nn.Module]) -> dict[torch.Tensor, str]:
        """Those that need a place, with their paths. Towers and drafts that no engine is sent need none."""
        entries = self._manifest.entries
        sends_towers = any(entry.reason == naming.TOWER and not entry.frozen for entry in entries)
        tensors = {}
        for inner in inners:
            for path, tensor in internals.stored_tensors(inner, drafts=bool(self._manifest.draft)):
                if sends_towers or naming.judge(path.partition(".")[0], ())[1] != naming.TOWER:
                    tensors[tensor] = path
        return tensors

    def _add_layer(self, layer: matching.Layer, prefix: str) -> None:
        for linear in layer.linears:
            self._add_linear(linear, prefix)
            if linear.role == "delta_in":
                for tensor, name, stretches in layouts.delta_tensors(linear):
                    self._add(tensor, [prefix + name], linear.group, stretches)
        for path, names in layouts.NORMS.items():
            self._add_norm(internals.find(layer.module, path), [prefix + name for name in names])
        for path, names in layouts.REPLICATED.items():
            if (tensor := internals.find(layer.module, path)) is not None:
                self._add(tensor, [prefix + name for name in names])

    def _add_draft(self, model: Any, trunk: str) -> None:
        """Checkpoints hold multi-token prediction as further layers, as DeepSeek's do, or apart, as Qwen's do."""
        for number, path, depth, layer in internals.draft_layers(model):
            prefix = f"{trunk}.layers.{model.config.num_layers + number}."
            names = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
            if "mtp.fc.weight" in self._manifest.sources:
                prefix = f"mtp.layers.{number}."
                names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
            for norm, name in zip((depth.enorm, depth.hnorm, depth.final_layernorm), names, strict=False):
                self._add_norm(norm, [name])
            weight, group = internals.weight_and_group(depth.eh_proj)
            self._add(weight, [f"{names[-1]}.weight"], group)
            self._add_layer(
                matching.Layer(number, layer, layer.config, list(internals.linears(layer, path)), []), prefix
            )

    def _add_linear(self, linear: Linear, prefix: str) -> None:
        masters, sources = linear.masters(), self._manifest.sources
        spellings = [[prefix + name for name in names] for names in layouts.spellings(linear)]
        names = next((names for names in spellings if all(_member(name, 0) in sources for name in names)), spellings[0])
        # A model's experts are many, and all have one layout.
        kind = id(linear.config), linear.role, linear.ranks, masters[0].shape, len(names)
        if kind not in self._stretches:
            self._stretches[kind] = list(map(layouts.stretches, layouts.row_positions(linear, len(names))))
        by_columns = layouts.splits_inputs(linear)
        for name, rows in zip(names, self._stretches[kind], strict=True):
            stretches, dim = (None, -1) if by_columns else (rows, -2)
            if linear.is_stacked:
                # A checkpoint's own stack may be transposed. Only one that the manifest can split is known not to be.
                self._name(masters[0], [_member(name, 0)])
                stacks = naming.stacked_names(name.partition(f".{EXPERT}.")[0])
                stacks = [stack for stack in stacks if naming.stacked_members(stack) == (name,)]
                self._add(masters[0], stacks or [name], linear.group, stretches, dim, stack=linear)
                continue
            for master, bias, number in zip(masters, linear.bias_masters(), linear.numbers, strict=True):
                member = _member(name, number)
                self._add(master, [member], linear.group, stretches, dim)
                if bias is not None:
                    group = None if by_columns else linear.group
                    self._add(bias, [member.removesuffix("weight") + "bias"], group, stretches)

    def _add_norm(self, module: Any, names: Sequence[str]) -> None:
        gain, bias, here = internals.norm_of(module)
        if bias is not None:
            self._add(bias, [f"{name}.bias" for name in names])
        if gain is None:
            return
        name = self._add(gain, [f"{name}.weight" for name in names])
        there = zero_centred(self._manifest).get(self._manifest.sources[name].pieces[0].entry)
        if here is None or (here and there is None):
            which = f"a {type(module).__name__}" if here is None else "the checkpoint's norm"
            raise self._refusal(gain, f"qrefit cannot tell whether {which} adds 1 to its weight")
        if here != bool(there):
            self._shifts[name] = 1 if here else -1

    def _add_ends(self, model: Any, trunk: str) -> None:
        """Adds what lies before and after the layers."""
        self._add_norm(internals.find(model, "decoder.final_layernorm"), [f"{trunk}.norm"])
        embedding, head, copies = internals.vocabulary_of(model)
        for copy in copies:
            self._unplaced.pop(copy, None)
        if embedding is not None:
            self._add_vocabulary(*embedding, [f"{trunk}.embed_tokens.weight", f"{trunk}.word_embeddings.weight"])
        if head is not None:
            name = self._add_vocabulary(*head, ["lm_head.weight", f"{trunk.removesuffix('model')}lm_head.weight"])
            if name in self._manifest.tied and not model.share_embeddings_and_output_weights:
                raise QrefitError(
                    f"The checkpoint ties {name} to the embedding, and the Megatron model has an output layer of its "
                    "own. Set share_embeddings_and_output_weights, or use a checkpoint with tie_word_embeddings=false."
                )

    def _add_vocabulary(self, weight: torch.Tensor, group: Any, names: Sequence[str]) -> str:
        """Leaves out the rows with which Megatron pads the vocabulary."""
        name = self._name(weight, names)
        rows = min(self._manifest.sources[name].shape[0], len(weight) * (1 if group is None else group.size()))
        return self._add(weight, [name], group, [Stretch(0, 0, rows)])

    def _add(
        self,
        tensor: torch.Tensor,
        names: Sequence[str],
        group: Any = None,
        stretches: Sequence[Stretch] | None = None,
        dim: int = 0,
        stack: Linear | None = None,
    ) -> str:
        """Adds views of `tensor` under the first of `names` that the checkpoint has, and returns that name.

        The ranks of `group` share `dim` evenly. `stretches` are the checkpoint's part of it, by default all.
        """
        name, values = self._name(tensor, names), tensor.detach()
        if stack is not None:
            values = stack.matrices(values)
        size, whole, shape = values.shape[dim], list(values.shape), self._manifest.sources[name].shape
        ranks, low = (1, 0) if group is None else (group.size(), group.rank() * size)
        stretches = stretches or [Stretch(0, 0, size * ranks)]
        whole[dim] = sum(stretch.length for stretch in stretches)
        spans = [((0, each),) for each in shape]
        if stack is not None:
            whole[0], spans[0] = stack.config.num_moe_experts, ((stack.numbers[0], stack.numbers[-1] + 1),)
        if whole != list(shape):
            raise self._refusal(tensor, f"its shards make {whole}, and the checkpoint's {name} is {list(shape)}")
        for row, position, length in stretches:
            start, stop = max(position, low), min(position + length, low + size)
            if start < stop:
                spans[dim] = ((row + start - position, row + stop - position),)
                self._found.append((name, Local(values.narrow(dim, start - low, stop - start), shape, tuple(spans))))
        self._unplaced.pop(tensor, None)
        return name

    def _name(self, tensor: torch.Tensor, names: Sequence[str]) -> str:
        for name in names:
            if name in self._manifest.sources:
                return name
        raise self._refusal(tensor, f"the checkpoint has no {names[0]}")

    def _refusal(self, tensor: torch.Tensor, cause: str) -> QrefitError:
        path = self._paths[tensor]
        otherwise = ", or add the draft to the recipe's `frozen`" if "mtp" in path.split(".") else ""
        return QrefitError(
            f"Megatron's {path} cannot be read in place: {cause}. Check that the engine holds this model. "
            f"If it does, {_STREAM}{otherwise}."
        )


def _member(name: str, number: int) -> str:
    return name.replace(EXPERT, str(number))
