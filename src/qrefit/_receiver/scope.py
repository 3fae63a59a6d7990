"""Finds the engine's modules that a manifest's layer may load into. Engines rename prefixes, but keep block numbers."""

from collections.abc import Iterable, Mapping

from torch import nn

from qrefit._manifest.entry import DRAFT
from qrefit._manifest.naming import is_in_tower
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank
from qrefit._receiver.site import Notices, Site, ancestors


def _block(layer: str, numbered: Mapping[str, list[str]]) -> str | None:
    """The one module whose name ends like the layer's, as `model.layers.3` and `model.language_model.layers.3` do."""
    parts = layer.split(".")
    candidates = numbered.get(".".join(parts[-2:]), [])
    shared = {name: len(set(name.split(".")) & set(parts)) - len(name.split(".")) / 100 for name in candidates}
    best = [name for name in candidates if shared[name] == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _without_weaker_claims(blocks: Mapping[str, str | None]) -> dict[str, str | None]:
    """A tower's block may be named so differently in the engine that the language model's looks more like it."""
    claims = {
        layer: (is_in_tower(layer) != is_in_tower(block), len(set(layer.split(".")) ^ set(block.split("."))))
        for layer, block in blocks.items()
        if block is not None
    }
    best = {blocks[layer]: claims[layer] for layer in sorted(claims, key=claims.__getitem__, reverse=True)}
    return {layer: block if claims.get(layer) == best.get(block) else None for layer, block in blocks.items()}


def find_scopes(layers: Iterable[str], modules: Mapping[str, nn.Module]) -> dict[str, list[str]]:
    """A numbered block's scope is its subtree. Every other layer gets all the modules outside those."""
    numbered: dict[str, list[str]] = {}
    for name in modules:
        if name.rpartition(".")[2].isdigit():
            numbered.setdefault(".".join(name.split(".")[-2:]), []).append(name)
    blocks = _without_weaker_claims({layer: _block(layer, numbered) for layer in layers})
    subtrees: dict[str, list[str]] = {block: [] for block in blocks.values() if block is not None}
    above = ancestors(subtrees)
    rest = []
    for name, module in modules.items():
        owners = ({name} | ancestors([name])) & subtrees.keys()
        for owner in owners:
            subtrees[owner].append(name)
        if not owners and (name not in above or module._parameters or module._buffers):
            rest.append(name)
    return {layer: rest if block is None else subtrees[block] for layer, block in blocks.items()}


def site_of(name: str, scope: list[str], adapter: Adapter, blank: Blank, notices: Notices) -> Site:
    seeds = list(dict.fromkeys(seed for module in scope for seed in blank.seeds[module]))
    return Site(name, adapter, blank, scope, seeds, notices)


def find_sites(layers: Iterable[str], adapter: Adapter, blank: Blank, notices: Notices) -> dict[str, Site]:
    """Of the model's own layers. A draft is another model."""
    scopes = find_scopes((name for name in layers if name != DRAFT), blank.modules)
    return {name: site_of(name, scope, adapter, blank, notices) for name, scope in scopes.items()}
