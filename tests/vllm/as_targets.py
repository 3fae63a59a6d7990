"""Scenarios with a `vllm.LLM` or an `AsyncLLM` as the target of a link. Each runs in a fork of its own.

`stock` is what stock vLLM generates on each of `folders`, and each scenario ends its engine's processes.
"""

import asyncio
import contextlib
import json
import os
import uuid
import weakref

import fastapi
import pytest
import requests
import uvicorn
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

import qrefit
from qrefit._transaction.messages import Score
from qrefit._weights import Checkpoint
from qrefit.engines.vllm import Middleware, launch_args
from tests import contract
from tests.ports import free_port
from tests.vllm import llm_contract
from tests.vllm.in_process import SMALL
from tests.vllm.servers import IS_OLD, KERNELS, KEY

RECIPE = qrefit.Recipe("mxfp8")
PROMPT = {"prompt_token_ids": [5]}
QUICK = SMALL | {"kernel_config": KERNELS, "enable_sleep_mode": True}


def greedy(tokens=1):
    return vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, detokenize=False, ignore_eos=True)


def steps(output):
    sampled = output.outputs[0]
    return [(token, step[token].logprob) for token, step in zip(sampled.token_ids, sampled.logprobs, strict=True)]


def generate(llm):
    return steps(llm.generate(PROMPT, greedy(), use_tqdm=False)[0])


def weights_of(folders):
    return [dict(Checkpoint(folder)) for folder in folders]


@contextlib.contextmanager
def offline(folder, recipe=RECIPE, *, in_process, **arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if in_process else "1"
    llm = vllm.LLM(**launch_args(folder, recipe, **QUICK | arguments))
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def dummy_weights_and_sleep(folders, stock, bare, in_process):
    """`bare` has the configuration, and no weights."""
    a, b = weights_of(folders)
    with offline(bare, in_process=in_process, load_format="dummy") as llm, qrefit.connect(llm) as link:
        with pytest.raises(qrefit.EngineBlocked, match="dummy weights"):
            generate(llm)
        link.sync(a)
        assert generate(llm) == stock[0]

        llm.sleep(level=1)
        with pytest.raises(qrefit.SyncError, match="weights are released"):
            link.sync(b)
        llm.wake_up()
        assert generate(llm) == stock[0]

        llm.sleep(level=2)
        llm.wake_up(["weights", "no such memory"])  # vLLM ignores it.
        assert link.status()[0].state == "blocked"
        llm.wake_up(["weights"])
        with pytest.raises(qrefit.EngineBlocked, match="weights were released"):
            generate(llm)
        link.sync(b, version=7)
        assert llm.llm_engine.is_sleeping()
        llm.wake_up(["kv_cache"])
        assert generate(llm) == stock[1] and link.verify(b) == []
        assert IS_OLD or llm.get_weight_version() == "7"

        with qrefit.connect(llm, staged=True) as staged:
            staged.sync(a)
            llm.sleep(level=2)
            llm.wake_up()
            assert generate(llm) == stock[0]

        if not IS_OLD:  # Its random sampling does not run under Triton's interpreter.
            scores = link._replicas[0].call(Score(prompts=[[5, stock[0][0][0]]], steps=0, seconds=300))["scores"]
            assert scores[0][0][0] == pytest.approx(stock[0][0], abs=0.02)
        with pytest.raises(qrefit.SyncError, match="cannot sync in the background"):
            link.sync_async(b)
        llm.sleep(level=0)
        llm.enqueue(PROMPT, greedy(), use_tqdm=False)
        with pytest.raises(qrefit.SyncError, match=r"unfinished requests.*Nothing changed"):
            link.sync(b)


def frozen_tensors_outlast_a_sleep(folders, stock):
    a, _ = weights_of(folders)
    recipe = qrefit.Recipe("mxfp8", frozen=["embed_tokens"])
    with offline(folders[0], recipe, in_process=True, load_format="dummy") as llm, qrefit.connect(llm) as link:
        # Its share is known once it has rehearsed, which it does as it starts.
        assert all(llm.collective_rpc(lambda worker: worker.weight_transfer_engine.rank.receiver.share()))
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        link.sync({name: tensor for name, tensor in a.items() if "embed_tokens" not in name and "lm_head" not in name})
        llm.wake_up(["kv_cache"])
        assert generate(llm) == stock[0]


def the_contract(folders, cold):
    with offline(folders[0], in_process=True) as llm:
        contract.check_all(contract.Subject(llm, weights_of(folders), cold, lambda: generate(llm)))


def beside_a_stock_engine(folder):
    """The hooks are on vLLM's classes by then."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    llm = vllm.LLM(**launch_args(folder, RECIPE, load_format="dummy", **QUICK))
    engine = weakref.ref(llm.llm_engine)
    del llm
    assert engine() is None
    with offline_stock(folder) as stock:
        assert generate(stock)
        qrefit.connect(stock)


@contextlib.contextmanager
def offline_stock(folder):
    llm = vllm.LLM(str(folder), **QUICK)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def under_an_external_launcher(folders, stock):
    """As TRL starts it."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    os.environ.update(place, MASTER_PORT=str(free_port()))
    with offline(folders[0], in_process=True, distributed_executor_backend="external_launcher") as llm:
        with qrefit.connect(llm) as link:
            link.sync(weights_of(folders)[1])
        assert generate(llm) == stock[1]


def without_a_method(folder, name):
    delattr(vllm.LLMEngine, name)
    vllm.LLM(**launch_args(folder, RECIPE, **QUICK))


class Extension:
    """A framework's own addition to vLLM's worker."""

    def own_call(self):
        return "answered"


async def last_output(engine, tokens=1, began=None, **options):
    async for output in engine.generate(PROMPT, greedy(tokens), uuid.uuid4().hex, **options):
        last = output
        if began:
            began.set()
    return last


async def begun(engine, tokens):
    began = asyncio.Event()
    request = asyncio.ensure_future(last_output(engine, tokens, began))
    await began.wait()
    return request


@contextlib.asynccontextmanager
async def own_app(engine):
    app = fastapi.FastAPI()
    app.add_middleware(Middleware, engine=engine, api_key=KEY)
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=free_port(), log_level="warning"))
    serving = asyncio.ensure_future(server.serve())
    while not server.started and not serving.done():
        await asyncio.sleep(0.01)
    try:
        yield f"http://127.0.0.1:{server.config.port}"
    finally:
        server.should_exit = True
        await serving


def through_the_command_line(arguments):
    """As verl makes its engine's configuration."""
    flags = []
    for name, value in arguments.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        flags += [f"--{name}", *(json.dumps(each) if isinstance(each, dict) else str(each) for each in values)]
    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def with_async_engine(scenario, folder, arguments, *args):
    async def main():
        engine = AsyncLLM.from_vllm_config(through_the_command_line(launch_args(folder, RECIPE, **QUICK | arguments)))
        try:
            await asyncio.wait_for(globals()[scenario](engine, *args), 500)
        finally:
            engine.shutdown()

    asyncio.run(main())


async def a_framework_s_steps(engine, folders, stock):
    """The engine has started on dummy weights, with the `Extension`."""
    assert await engine.collective_rpc("own_call") == ["answered"]
    (a, b), apart = weights_of(folders), asyncio.to_thread
    with pytest.raises(qrefit.EngineBlocked, match="dummy weights"):
        await last_output(engine)
    with pytest.raises(qrefit.SyncError, match="would block the engine's own event loop"):
        qrefit.connect(engine)

    async with own_app(engine) as url:
        assert (await apart(requests.get, f"{url}/health_weights", timeout=60)).status_code == 503
        with pytest.raises(qrefit.SyncError, match="refused the key"):
            await apart(qrefit.connect, url)
        link = await apart(qrefit.connect, url, api_key=KEY)
        await apart(link.sync, a)
        await apart(link.close)
        assert (await apart(requests.get, f"{url}/health_weights", timeout=60)).status_code == 200
    assert steps(await last_output(engine)) == stock[0]

    draining, continuing = [await apart(qrefit.connect, engine, in_flight=each) for each in ("drain", "continue")]
    await engine.sleep(level=2)
    await engine.wake_up(["weights"])
    await apart(draining.sync, b)
    assert await engine.is_paused()
    await engine.wake_up(["kv_cache"])
    assert steps(await last_output(engine)) == stock[1]

    # The user's pause outlasts a sync, and a request that it holds goes on only if the link allows that.
    request = await begun(engine, 8)
    await engine.pause_generation(mode="keep", clear_cache=False)
    with pytest.raises(qrefit.SyncError, match=r"held by a pause.*Nothing changed"):
        await apart(draining.sync, a)
    await apart(continuing.sync, a, version=9)
    assert await engine.is_paused() and not request.done()
    await engine.resume_generation()
    sampled = (await request).outputs[0]
    assert sampled.finish_reason == "length"
    assert IS_OLD or [span.version for span in sampled.weight_versions] == ["2", "9"]

    # A sync outlasts the user's resume.
    loop, resumes = asyncio.get_running_loop(), []

    def stream():
        yield from b.items()
        resumes.append(asyncio.run_coroutine_threadsafe(engine.resume_generation(), loop))
        with pytest.raises(TimeoutError):
            resumes[0].result(timeout=0.5)

    small = await apart(qrefit.connect, engine, **contract.SMALL_BUCKETS)
    await apart(small.sync, stream())
    await asyncio.wrap_future(resumes[0])

    request = await begun(engine, 60)
    await engine.sleep(level=2, mode="keep")
    await engine.wake_up()
    assert (await request).outputs[0].finish_reason == "abort"
    for link in (draining, continuing, small):
        await apart(link.close)


async def several_ranks(engine, folders, stock, replicas, ranks):
    """Each replica serves each version."""
    weights = weights_of(folders)
    link = await asyncio.to_thread(qrefit.connect, engine)
    assert len((await asyncio.to_thread(link.status))[0].ranks) == ranks
    for which in (1, 0):
        await engine.sleep(level=2)
        await engine.wake_up(["weights"])
        await asyncio.to_thread(link.sync, weights[1 - which])
        await engine.wake_up(["kv_cache"])
        await asyncio.to_thread(link.sync, weights[which])
        assert await asyncio.to_thread(link.verify, weights[which]) == []
        for replica in range(replicas):
            output = await last_output(engine, 2, data_parallel_rank=replica)
            assert steps(output)[:1] == stock[which]
    await asyncio.to_thread(link.close)


def contract_with_two_ranks(folders):
    llm_contract.check_all(folders, RECIPE, SMALL | {"kernel_config": KERNELS, "tensor_parallel_size": 2})
