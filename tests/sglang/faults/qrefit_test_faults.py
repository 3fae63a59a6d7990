"""An SGLang plugin that plants faults in the schedulers, which a test's own patches cannot reach."""

import os
from pathlib import Path

import qrefit_test_strikes
import torch


def register():
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop

    from qrefit._receiver import layer
    from qrefit.engines.sglang._plugin import internals, worker

    def rank():
        """Each data-parallel replica has a process group of its own."""
        [each] = worker._WORKERS.values()
        arguments, own = each._runner.server_args, torch.distributed.get_rank()
        if arguments.dp_size == 1 or getattr(arguments, "enable_dp_attention", False):
            return own
        return internals.replica_of(each.scheduler) * arguments.tp_size + own

    qrefit_test_strikes.plant(os.environ["QREFIT_TEST_FAULTS"], rank)
    refit = layer.Layer.refit

    def failing_refit(self, image):
        refit(self, image)
        armed = Path(os.environ["QREFIT_TEST_FAULTS"], f"rank-{rank()}")
        if armed.exists() and self.site.name == "model.layers.1":
            armed.unlink()  # A rollback from an image comes this way too.
            raise RuntimeError("injected")

    def wipe(self, tag):
        """What the real memory saver, which needs a GPU, does to the weights."""
        for each in worker._WORKERS.values() if tag == "weights" else ():
            for tensor in each.receiver.live_tensors().values():
                tensor.untyped_storage().fill_(0x7F)

    layer.Layer.refit, _TorchMemorySaverAdapterNoop.pause = failing_refit, wipe
