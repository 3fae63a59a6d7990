"""The contract suite against a `vllm.LLM` whose workers are other processes, on a CPU or a GPU."""

import contextlib

import vllm

from qrefit._selftest.judge import SCRATCH
from qrefit._weights import Checkpoint
from qrefit.engines.vllm import launch_args
from tests import contract


class Faults:
    """A worker extension. The fault strikes in the last rank alone."""

    def arm_fault(self):
        self._fault = contract.fault_in_this_process(lambda: self.rank == self.parallel_config.world_size - 1)
        self._fault.__enter__()

    def disarm_fault(self):
        self._fault.__exit__(None, None, None)


@contextlib.contextmanager
def _running(folder, recipe, flags):
    llm = vllm.LLM(**launch_args(folder, recipe, worker_extension_cls=f"{__name__}.Faults", **flags))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def check_all(folders, recipe, flags):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=2, detokenize=False, ignore_eos=True)
    with _running(folders[1], recipe, flags) as other:
        cold_b = contract.hashes(other)
    with _running(folders[0], recipe, flags) as llm:

        @contextlib.contextmanager
        def fault():
            llm.collective_rpc("arm_fault")
            try:
                yield
            finally:
                llm.collective_rpc("disarm_fault")

        def request():
            llm.generate({"prompt_token_ids": [5]}, greedy, use_tqdm=False)

        weights, cold = [dict(Checkpoint(folder)) for folder in folders], [contract.hashes(llm), cold_b]
        contract.check_all(contract.Subject(llm, weights, cold, request, fault, changes=SCRATCH.search))
