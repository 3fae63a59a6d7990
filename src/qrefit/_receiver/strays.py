"""Finds the parameters that a checkpoint holds outside the numbered blocks, and an engine inside one.

Such a module has to be in its layer's scope. Or else a rehearsal would write it live, and a rollback would miss it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from qrefit._dialects import Dialect, members
from qrefit._manifest import Manifest, naming
from qrefit._receiver.census import address, has_bytes
from qrefit._receiver.reach import samples_of
from qrefit._receiver.scope import site_of
from qrefit._receiver.site import Site, Staging
from qrefit._receiver.trace import Watch, without_pools


class _Shield(Watch):
    """Leaves out each write to the storages in `owners`, and notes whose it was."""

    def __init__(self, owners: Mapping[int, str]) -> None:
        super().__init__()
        self._owners, self.reached = owners, dict[str, None]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.name.endswith("_") and has_bytes(args[0]) and address(args[0]) in self._owners:
            self.reached[self._owners[address(args[0])]] = None
            return args[0]
        return func(*args, **(kwargs or {}))


def with_strays(site: Site, manifest: Manifest, dialect: Dialect, device: torch.device) -> Site:
    """The site, with all the modules whose parameters its layer loads into. Tables are too large to load for that."""
    entries = [manifest.entries[index] for index in manifest.layers[site.name]]
    is_table = any(len(each.shape) > 1 and each.reason in (naming.EMBEDDING, naming.HEAD) for each in entries)
    if site.name.rpartition(".")[2].isdigit() or is_table:
        return site
    scope, modules = set(site.scope), site.blank.modules.items()
    held = ((name, each) for name, module in modules if name not in scope for each in module.parameters(False))
    shield = _Shield({address(parameter): name for name, parameter in held if has_bytes(parameter)})
    samples = {sample.name: sample.stack for sample in samples_of(entries, dialect, device)}
    staged = site.staged(site.scope, Staging())
    # The guards and the rehearsal explain a loader that raises.
    with suppress(Exception), torch.inference_mode(False), torch.no_grad(), staged, without_pools(), shield:
        site.adapter.load(members(samples))
    return site_of(site.name, [*site.scope, *shield.reached], site.adapter, site.blank, site.notices)
