"""An SGLang plugin that plants faults in the schedulers, which a test's own patches cannot reach."""

import json
import os
import time
from pathlib import Path

import qrefit_test_strikes
import torch


def register():
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop

    from qrefit._receiver import layer
    from qrefit.engines.sglang._plugin import internals, loras, worker

    def rank():
        """Each data-parallel replica has a process group of its own."""
        [each] = worker._WORKERS.values()
        arguments, own = each._runner.server_args, torch.distributed.get_rank()
        if arguments.dp_size == 1 or getattr(arguments, "enable_dp_attention", False):
            return own
        return internals.replica_of(each.scheduler) * arguments.tp_size + own

    qrefit_test_strikes.plant(os.environ["QREFIT_TEST_FAULTS"], rank)
    refit, load_lora = layer.Layer.refit, loras.Arrivals.load

    def strike(place):
        armed = Path(os.environ["QREFIT_TEST_FAULTS"], f"rank-{rank()}")
        if armed.exists() and place == (armed.read_text() or "model.layers.1"):
            armed.unlink()  # A rollback from an image comes this way too.
            raise RuntimeError("injected")

    def failing_refit(self, image):
        refit(self, image)
        strike(self.site.name)

    def failing_load(self, step):
        load_lora(self, step)
        strike("lora")

    def wipe(self, tag):
        """What the real memory saver, which needs a GPU, does to the weights."""
        for each in worker._WORKERS.values() if tag == "weights" else ():
            for tensor in each.receiver.live_tensors().values():
                tensor.untyped_storage().fill_(0x7F)

    layer.Layer.refit, _TorchMemorySaverAdapterNoop.pause = failing_refit, wipe
    loras.Arrivals.load = failing_load
    _plant_rebalance(worker)
    _plant_grammar()
    if claimed := os.environ.get("QREFIT_TEST_CAPABILITY"):
        _claim_a_gpu(tuple(json.loads(claimed)))


def _claim_a_gpu(capability):
    """The engine builds that GPU's layouts, and cannot generate."""
    from qrefit.engines.sglang._plugin import hooks
    from tests.sglang import gpu_claims

    load_with = hooks._load_with

    def on_a_gpu(load, original, runner):
        if not runner.is_draft_worker:
            gpu_claims.claim(capability)
            gpu_claims.without_deepep()
        load_with(load, original, runner)

    hooks._load_with = on_a_gpu


def _plant_rebalance(worker):
    """The CPU has no kernel for expert parallelism, so a census stands in for the forward pass that ends in EPLB."""
    from qrefit._transaction.messages import Census

    take_step = worker.Worker.take_step

    def after_a_pass(self, step):
        loads = Path(os.environ["QREFIT_TEST_FAULTS"], "expert-loads")
        if isinstance(step, Census) and loads.exists():
            from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder

            torch.cpu.empty_cache = lambda: None
            counts = torch.tensor([json.loads(loads.read_text())])
            record = {"logical_count": counts, "average_utilization_rate_over_window": None}
            get_global_expert_distribution_recorder().dump_record = lambda output_mode: record
            self._runner.eplb_manager.on_forward_pass_end()
            self._runner.eplb_manager.on_forward_pass_end()
        return take_step(self, step)

    worker.Worker.take_step = after_a_pass


def _plant_grammar():
    """A grammar back end that compiles for as long as a file is there, and then finds the grammar invalid."""
    from sglang.srt.constrained import base_grammar_backend as grammars
    from sglang.srt.constrained import grammar_manager

    compiling = Path(os.environ["QREFIT_TEST_FAULTS"], "grammar")

    class Slow(grammars.BaseGrammarBackend):
        def dispatch_regex(self, key_string):
            compiling.write_text("begun")
            while compiling.exists():
                time.sleep(0.02)
            return grammars.InvalidGrammarObject("compiled to the end")

    create = grammar_manager.GrammarManager.__init__

    def with_backend(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.grammar_backend = self.grammar_backend or Slow()

    grammar_manager.GrammarManager.__init__ = with_backend
