"""Finds what a loader writes beyond the layer that it is given, while it keeps that from reaching live storage.

A checkpoint may hold a tensor outside the numbered blocks that the engine holds inside one. That module has to be in
its layer's scope, or else a rehearsal would write it live, and a rollback would miss it. A loader that changes other
layers whatever it is given cannot be repeated at all.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from qrefit._dialects import Dialect, members
from qrefit._errors import RecipeError
from qrefit._manifest import Manifest, naming
from qrefit._receiver.census import Path, address, dotted, fetch, has_bytes, same, take_census
from qrefit._receiver.reach import samples_of
from qrefit._receiver.scope import site_of
from qrefit._receiver.site import Site, Staging
from qrefit._receiver.trace import Watch, without_pools


def _differ(live: torch.Tensor, copy: torch.Tensor) -> bool:
    return not same(live.contiguous(), copy.contiguous())


class _Shield(Watch):
    """Has each write to one of the `live` tensors go to a copy.

    `reached` are the modules that would have got some of the `samples`. `changed` are the tensors that would have
    changed without.
    """

    def __init__(self, live: Mapping[Path, torch.Tensor], samples: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._paths = {address(tensor): path for path, tensor in live.items()}
        self._from_samples = {address(each): each for each in samples}  # Held, so that no other gets an address.
        self.reached, self.changed = dict[str, None](), list[Path]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema.arguments, kwargs or {}
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        written = list(filter(has_bytes, tree_leaves(written)))
        live = [each for each in written if address(each) in self._paths]
        is_sample = any(address(each) in self._from_samples for each in filter(has_bytes, tree_leaves(given)))
        copies = {id(each): each.clone() for each in live}
        args, kwargs = tree_map_only(torch.Tensor, lambda each: copies.get(id(each), each), (args, kwargs))
        result = func(*args, **kwargs)
        if is_sample:
            self._from_samples |= {address(each): each for each in tree_leaves(result) if has_bytes(each)}
            self.reached |= {str(self._paths[address(each)][0]): None for each in live}
        else:
            self.changed += [self._paths[address(each)] for each in live if _differ(each, copies[id(each)])]
        return result


def with_strays(site: Site, manifest: Manifest, dialect: Dialect, device: torch.device) -> Site:
    """The site, with all the modules that its layer loads into. It tries the layers that are no block and no table."""
    entries = [manifest.entries[index] for index in manifest.layers[site.name]]
    is_table = any(len(each.shape) > 1 and each.reason in (naming.EMBEDDING, naming.HEAD) for each in entries)
    if site.name.rpartition(".")[2].isdigit() or is_table:
        return site
    modules, scope = site.blank.modules, set(site.scope)
    live = take_census({name: module for name, module in modules.items() if name not in scope}).tensors
    samples = {sample.name: sample.stack for sample in samples_of(entries, dialect, device)}
    shield = _Shield(live, samples.values())
    try:
        with torch.inference_mode(False), torch.no_grad(), site.staged(site.scope, Staging()), without_pools(), shield:
            site.adapter.load(members(samples))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # The guards and the rehearsal meet it again, and explain it.
        pass
    now = {path: fetch(modules[path[0]], path) for path in live}
    replaced = [path for path, each in now.items() if has_bytes(each) and each.data_ptr() != live[path].data_ptr()]
    for path in shield.changed + replaced:
        raise RecipeError(
            f"The engine's loader changes {dotted(path)} each time that it is called, here for {site.name}. So it "
            "cannot take one layer at a time, as a refit needs. Use another engine."
        )
    return site_of(site.name, [*site.scope, *shield.reached], site.adapter, site.blank, site.notices)
