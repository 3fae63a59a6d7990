"""The contract suite, against SGLang's real model, loader and post-processing."""

from qrefit import Recipe
from qrefit._selftest.judge import SCRATCH
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests import contract
from tests.sglang import in_process

BLACKWELL = (10, 0)


def start(arguments):
    return in_process.load_engine(arguments, BLACKWELL)[1]


def cold_load(arguments):
    return contract.hashes(start(arguments))


def check_all(arguments, folders, cold):
    engine, weights = start(arguments), [dict(Checkpoint(folder)) for folder in folders]
    request = contract.a_request_through(engine)
    contract.check_all(contract.Subject(engine, weights, cold, request, changes=SCRATCH.search))


def test_the_contract(checkpoints):
    folders = checkpoints("qwen3_moe")
    arguments = [launch_args(folder, Recipe("mxfp8", "mxfp8"), capability=BLACKWELL) for folder in folders]
    with in_process.children() as run:
        run(check_all, arguments[0], folders, [run(cold_load, each) for each in arguments])
