"""verl's own worker, on two FSDP2 ranks, updates a server that verl's own launcher started."""

import asyncio
import contextlib
import functools
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import requests
import torch

import qrefit
from tests.sglang import tiny_models, verl_job
from tests.sglang.harness import OLD, cpu_flags
from tests.sglang.servers import PROMPT
from tests.sglang.verl_actors import actor

# On a CPU, 0.5.12 generates only in BF16, and 1.0.1 leaves the activations of MXFP4 experts alone.
SETTINGS = (
    ["rollout.quantization={linear: null, moe: null}"]
    if OLD
    else [
        "rollout.quantization={moe: MXFP4, activations: false}",
        "actor.fsdp_config.qat.enable=true",
        "actor.fsdp_config.qat.mode=mxfp4",
    ]
)
RECIPE = qrefit.Recipe(moe=None if OLD else "mxfp4", activations=OLD)


class Job:
    def __init__(self, server, ranks, folder):
        self.server, self.ranks, self.folder = server, ranks, folder

    def attempt(self, function, *args):
        """Futures of a call on every rank at once."""
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            return [pool.submit(rank.run, function, *args) for rank in self.ranks]

    def on_ranks(self, function, *args):
        return [future.result() for future in self.attempt(function, *args)]

    def train_to(self, weights):
        self.on_ranks(lambda actor: verl_job.load(actor.instance, weights))

    def update(self, step):
        """In the order of verl's trainer."""
        self.server.sleep()
        self.on_ranks(lambda actor: actor.instance.update_weights(global_steps=step))

    def generate(self):
        sampling = {"temperature": 0, "max_new_tokens": 1, "prompt_logprobs": 0}
        return self.server.generate(PROMPT, sampling, uuid.uuid4().hex).extra_fields

    def logprobs(self):
        return torch.tensor(self.generate()["prompt_logprobs"][:-1]).flatten()

    def differing(self, weights):
        url, key = self.server.get_link_arguments()
        with qrefit.connect(url, RECIPE, api_key=key) as link:
            return link.verify(weights)


@pytest.fixture(scope="module")
def models():
    return [tiny_models.build(tiny_models.qwen3_moe, seed, loud_experts=True) for seed in range(2)]


@pytest.fixture(scope="module")
def weights(models):
    return [model.state_dict() for model in models]


@pytest.fixture(scope="module")
def started(checkpoints):
    """The trainer takes its two ranks for one server's, so one leads and one follows. The server has one rank."""
    folder = checkpoints("qwen3_moe")[0]
    flags = cpu_flags(sleep_on_idle=True, enable_memory_saver=False)
    flags = [f"rollout.engine_kwargs.sglang.{name}={value}" for name, value in flags.items()]
    serving = verl_job.configuration(folder, *SETTINGS, *flags, "rollout.tensor_model_parallel_size=1")
    training = verl_job.configuration(folder, *SETTINGS, "rollout.checkpoint_engine.update_weights_bucket_megabytes=1")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        server = stack.enter_context(actor(root / "server"))
        launched = pool.submit(server.run, verl_job.launch, serving)
        ranks = [stack.enter_context(actor(root / str(n), **verl_job.rank_environment(n, 2))) for n in range(2)]
        job = Job(server, ranks, folder)
        job.on_ranks(verl_job.join, root / "store", server)
        job.on_ranks(lambda actor: setattr(actor, "instance", verl_job.build_worker(training, "actor_rollout")))
        launched.result()
        with pytest.raises(qrefit.EngineBlocked, match="dummy weights"):
            job.generate()
        yield job


@pytest.fixture
def job(started, weights):
    """Serving A as step 0."""
    started.train_to(weights[0])
    started.update(0)
    return started


def test_the_rollout_follows_the_actor(job, weights):
    first = job.logprobs()
    assert job.differing(weights[0]) == []
    job.train_to(weights[1])
    job.update(7)
    assert job.differing(weights[1]) == [] != job.differing(weights[0])
    assert job.server.get_metrics()["gathered"] == 0
    assert job.generate()["global_steps"] == 7 and not torch.equal(job.logprobs(), first)
    url, _ = job.server.get_link_arguments()
    assert requests.get(f"{url}/model_info", timeout=60).json()["weight_version"] == "7"
    job.train_to(weights[0])
    job.update(8)
    assert torch.equal(job.logprobs(), first)


@pytest.mark.skipif(OLD, reason="0.5.12 generates only in BF16 on a CPU")
def test_qat_brings_the_actor_to_the_rollout(job, models, weights):
    job.train_to(weights[1])
    job.update(1)
    trained = job.on_ranks(lambda actor: verl_job.logprobs(actor.instance.actor.engine.module, PROMPT))[0]
    served = job.logprobs()
    with_qat, without = ((each - served).abs().mean() for each in (trained, verl_job.logprobs(models[1], PROMPT)))
    print(f"Mean difference in logprobs: {with_qat:.4f} with QAT, {without:.4f} without")
    assert with_qat < without / 3


def test_a_failed_sync_reaches_every_rank_and_the_next_one_heals(job, weights):
    name = "model.layers.0.self_attn.q_proj.weight"
    job.train_to(weights[1] | {name: weights[1][name] * torch.nan})
    job.server.sleep()
    for future in job.attempt(lambda actor: actor.instance.update_weights(1)):
        assert isinstance(future.exception(), qrefit.SyncError) and f"{name} holds NaN" in str(future.exception())
    stream = list((weights[1] | {name: weights[1][name] * torch.nan}).items())
    gathered = job.attempt(lambda actor: actor.instance.rollout.update_weights(iter(stream)))
    leader, follower = (each.exception() for each in gathered)
    assert isinstance(leader, qrefit.SyncError) and f"{name} holds NaN" in str(leader)
    assert isinstance(follower, qrefit.SyncError) and f"rank 0. {leader}" in str(follower)
    job.train_to(weights[1])
    job.update(1)
    assert job.differing(weights[1]) == [] and job.generate()["global_steps"] == 1


def begin_again(actor, **options):
    """The next update is a first one."""
    adapter = actor.instance.rollout
    adapter._updater.close()
    adapter._updater = None
    vars(adapter.config)["custom"] = {"qrefit": options}


def test_the_first_update_is_checked_once(job, weights):
    def check(actor):
        from qrefit.integrations.verl._updater import run_due_check

        return run_due_check("naive")

    def check_another_model(actor):
        from transformers.activations import ACT2FN

        experts = [each for each in actor.instance.actor.engine.module.modules() if hasattr(each, "gate_up_proj")]
        with contextlib.ExitStack() as stack:
            for each in experts:
                stack.enter_context(mock.patch.object(each.act_fn, "forward", ACT2FN["relu"].forward))
            return check(actor)

    for options, expected in (({}, ["check_k3"]), ({"check": False}, [])):
        job.on_ranks(functools.partial(begin_again, **options))
        job.update(1)
        assert [list(each) for each in job.on_ranks(check)] == [expected] * 2 and job.on_ranks(check) == [{}, {}]
    job.on_ranks(begin_again)
    job.update(2)
    assert all("does not compute this model" in str(each.exception()) for each in job.attempt(check_another_model))


def test_shards_that_a_link_cannot_read_are_gathered_instead(job, weights):
    async def update(actor):
        worker = actor.instance
        begin_again(actor)
        policy = worker.actor.engine.get_per_tensor_param()[0].actor
        unknown = torch.nn.Linear(2, 2)
        with mock.patch.object(policy, "on_device", lambda: contextlib.nullcontext(unknown)):
            await worker.update_weights(global_steps=3)
        reason, policy.why_gathered = policy.why_gathered, None
        return reason

    job.train_to(weights[1])
    job.server.sleep()
    assert all(job.on_ranks(update))
    assert job.server.get_metrics()["gathered"] == 1 and job.differing(weights[1]) == []


def test_a_checkpoint_engines_stream_with_one_buffer(job, weights):
    new = weights[1]

    async def update(actor):
        async def received():
            buffer = torch.empty(max(tensor.numel() for tensor in new.values()), dtype=torch.bfloat16)
            for name, tensor in new.items():
                await asyncio.sleep(0)
                yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)

        await actor.instance.rollout.update_weights(received(), global_steps=2, wire_format="named_tensors")

    # The order of `CheckpointEngineManager.update_weights`.
    job.server.abort_all_requests()
    job.server.release_kv_cache()
    job.on_ranks(update)
    job.server.resume_kv_cache()
    job.server.resume_generation()
    assert job.generate()["global_steps"] == 2 and job.differing(new) == []


def test_verls_own_deltas_are_refused(job, weights):
    new, keywords, reason = weights[1], {"wire_format": "delta_flush"}, "complete sequence of buckets"
    for future in job.attempt(lambda actor: actor.instance.rollout.update_weights(iter(new.items()), **keywords)):
        assert isinstance(future.exception(), qrefit.RecipeError) and reason in str(future.exception())
    assert job.differing(weights[0]) == []


def test_a_stream_that_fails_raises_at_once_while_other_ranks_are_elsewhere(job, weights):
    first = next(iter(weights[1].items()))

    async def update(actor):
        def stream():
            yield first
            raise torch.OutOfMemoryError("in a gather")

        if torch.distributed.get_rank() == 0:
            await actor.instance.rollout.update_weights(stream())

    leader, follower = job.attempt(update)
    assert isinstance(leader.exception(), torch.OutOfMemoryError) and follower.exception() is None


def test_repeated_requests_are_harmless(job):
    before, (url, key) = job.logprobs(), job.server.get_link_arguments()
    for route in ("release", "release", "resume", "resume"):
        headers, tags = {"Authorization": f"Bearer {key}"}, {"tags": ["kv_cache", "weights"]}
        requests.post(f"{url}/{route}_memory_occupation", json=tags, headers=headers, timeout=60).raise_for_status()
    assert torch.equal(job.logprobs(), before)
    job.on_ranks(lambda actor: actor.instance.rollout.release())
    with pytest.raises(qrefit.EngineBlocked, match="released"):
        job.generate()
    for _ in range(2):
        job.on_ranks(lambda actor: actor.instance.update_weights(global_steps=0))
    assert torch.equal(job.logprobs(), before)


def test_no_buffer_outlives_a_sync(job):
    def mapped(actor):
        import gc

        gc.collect()
        return "/dev/shm/qrefit-" in Path("/proc/self/maps").read_text()

    assert job.on_ranks(mapped) == [False, False]


@pytest.mark.skipif(OLD, reason="0.5.12 needs no key")
def test_the_server_gets_a_key_of_its_own(job):
    with pytest.raises(qrefit.SyncError, match="refused the key"):
        qrefit.connect(job.server.get_link_arguments()[0])


def test_qat_under_verls_default_strategy(started):
    settings = ["rollout.quantization={moe: mxfp4}", "actor.qat.enable=true", "actor.qat.mode=mxfp4"]
    config = verl_job.configuration(started.folder, *settings, "actor.strategy=fsdp")
    folder, recipe = started.folder, qrefit.Recipe(moe="mxfp4")

    def step(actor):
        engine = verl_job.build_worker(config, "actor").actor.engine
        rollout = qrefit.EmbeddedEngine(folder, recipe, device="cpu")
        # For FSDP1 this function needs a device with an index, and the model is on its device already.
        in_place = mock.patch(f"{type(engine).__module__}.load_fsdp_model_to_gpu")
        with in_place, qrefit.connect(rollout) as link:
            differing = link.verify(engine.get_per_tensor_param()[0])
        return (
            type(engine.module).__name__,
            differing,
            verl_job.logprobs(engine.module, PROMPT),
            rollout.logprobs([PROMPT]),
        )

    for kind, differing, trained, served in started.on_ranks(step):
        assert (kind, differing) == ("FullyShardedDataParallel", []) and torch.equal(trained, served[0])


def test_with_lora_the_reference_policy_has_no_qat(started):
    lora = ["model.lora_rank=8", "model.lora.merge=true", "model.target_modules=[q_proj,k_proj,v_proj]"]
    qat = ["rollout.quantization=nvfp4", "actor.qat.enable=true", "actor.qat.mode=rollout"]
    with_qat, without = (verl_job.configuration(started.folder, *lora, *more) for more in (qat, qat[:1]))

    def step(actor):
        engine, plain = (verl_job.build_worker(config, "actor").actor.engine for config in (with_qat, without))
        before = verl_job.logprobs(engine.module, PROMPT)
        with engine.disable_adapter(), plain.disable_adapter():  # As verl's worker scores the reference policy.
            reference, expected = (verl_job.logprobs(each.module, PROMPT) for each in (engine, plain))
        return before, reference, expected, verl_job.logprobs(engine.module, PROMPT)

    for before, reference, expected, after in started.on_ranks(step):
        assert torch.equal(reference, expected) and torch.equal(before, after) and not torch.equal(before, reference)


def test_all_ranks_and_the_rollout_get_the_same_nvfp4_scales(started):
    qat = ["actor.qat.enable=true", "actor.qat.mode=nvfp4"]
    config, folder = verl_job.configuration(started.folder, "rollout.quantization={moe: nvfp4}", *qat), started.folder

    def step(actor):
        engine, rank = verl_job.build_worker(config, "actor").actor.engine, torch.distributed.get_rank()
        verl_job.logprobs(engine.module, PROMPT)
        owner = engine.module._qrefit_scales
        owner.sites[0].observe(torch.full((1, 16), 5000.0 * rank))
        rollout = qrefit.EmbeddedEngine(folder, qrefit.Recipe(moe="nvfp4"), device="cpu")
        with qrefit.connect(rollout) as link:
            link.sync(engine.get_per_tensor_param()[0])
        live = {name: float(each.max()) for name, each in rollout.live_tensors().items() if "input" in name}
        return owner.state().in_use, {name: scale for name, scale in live.items() if "scale" in name}

    (exponents, scales), other = started.on_ranks(step)
    assert (exponents, scales) == other
    assert max(exponents.values()) == 1 and set(scales.values()) == {2.0**each for each in exponents.values()}
