"""miles's `WeightUpdater` and `WeightTransferProtocol`: a stand-in, and the real ones of any checkouts.

QREFIT_TEST_MILES_UPDATERS lists those checkouts, as PATH would. Only `updater.py` and `protocol.py` are read from each.
"""

import ast
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from tests.slime.frameworks import plant

PACKAGE = "backends.training_utils.weight_update"
CHECKOUTS = [each for each in os.environ.get("QREFIT_TEST_MILES_UPDATERS", "").split(os.pathsep) if each]


class _Protocol:
    def __init__(self, args):
        self.is_sender = None

    def connect(self, rollout_engines, engine_gpu_counts, engine_gpu_offsets):
        raise NotImplementedError


class _Updater:
    def __init__(self, args, model, weights_getter, iterator_factory, quantization_config, **_):
        self.protocol = sys.modules[f"miles.{PACKAGE}.updater"].get_weight_transfer_protocol(args)
        placement = self.protocol.required_placement
        iterator = iterator_factory(args, model, required_placement=placement, quantization_config=quantization_config)
        self._buckets = lambda materialize: iterator.iter_hf_weights(weights_getter(), materialize=materialize)
        self.weight_version, self.pop_metrics = 0, self.protocol.pop_metrics

    def connect_rollout_engines(self, rollout_engines, engine_gpu_counts, engine_gpu_offsets):
        self.protocol.connect(rollout_engines, engine_gpu_counts, engine_gpu_offsets)

    def update_weights(self):
        assert not self.protocol.begin_sync(self.weight_version + 1, self._buckets)


def plant_updater(patch, checkout=None):
    """Returns the class that miles's actor imports."""
    plant(patch, "miles", f"{PACKAGE}.hf_weight_iterator", WeightUpdatePlacement=SimpleNamespace)
    if checkout is None:
        plant(patch, "miles", f"{PACKAGE}.protocol", WeightTransferProtocol=_Protocol)
        plant(patch, "miles", f"{PACKAGE}.updater", get_weight_transfer_protocol=None)
        return _Updater
    _load(patch, checkout, "protocol")
    return _load(patch, checkout, "updater").WeightUpdater


def _load(patch, checkout, name):
    """What the file imports from miles or Ray is a mock. Those that would call an engine fail."""
    path = Path(checkout, "miles", *PACKAGE.split("."), f"{name}.py")
    source = ast.parse(path.read_text())
    for node in source.body:
        is_foreign = isinstance(node, ast.ImportFrom) and node.module.startswith(("miles.", "ray."))
        if is_foreign and node.module not in (f"miles.{PACKAGE}.protocol", f"miles.{PACKAGE}.hf_weight_iterator"):
            failure = AssertionError("miles has called an engine.") if node.module.endswith(".session") else None
            plant(patch, node.module, None, **{each.name: MagicMock(side_effect=failure) for each in node.names})
    module = plant(patch, "miles", f"{PACKAGE}.{name}")
    exec(compile(source, path, "exec"), vars(module))
    return module
