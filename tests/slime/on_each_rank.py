"""The updater on two Gloo ranks of a real Megatron model, into embedded engines behind sockets.

The hook is reached as in a job, through the command. The framework's converter is a stream of known tensors, each of
which is a collective call.
"""

import contextlib
import inspect
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import qrefit
from qrefit._qat.scales import Site
from qrefit._weights.scales import OWNER
from tests import http_engine
from tests.live import differing, live_bytes
from tests.megatron import bridge, without_cuda
from tests.slime import frameworks, weight_updaters

RECIPE = qrefit.Recipe("nvfp4", "nvfp4")
TOKENS = torch.arange(3, 19)[None]
NORM = "model.norm.weight"
CALLS = []
# Or a connection's thread, which ends with the other rank, may free tensors as Python exits. That aborts it.
SERVERS = []


@pytest.fixture(scope="session")
def stack(request, folder):
    """Joins the other rank, and holds this one's servers until both have ended."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        without_cuda.start(patch)
        yield stack
        if not request.session.testsfailed:
            dist.barrier()
            dist.destroy_process_group()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Saved before the ranks have joined, after which transformers writes on rank 0 only."""
    folder = tmp_path_factory.mktemp("checkpoint")
    bridge.checkpoint("qwen3_moe")[0].save_pretrained(folder)
    return folder


def own_init(args):
    CALLS.append(args)


def logits(chunks, store_prefix=""):
    length = TOKENS.shape[1]
    return chunks[0](TOKENS, torch.arange(length)[None], torch.ones(1, 1, length, length).triu(1).bool()).detach()


def gathered(shards, materialize=True):
    for pair in shards.items():
        dist.barrier()
        if materialize:
            yield [pair]


class Job:
    """Each rank hosts one engine."""

    def __init__(self, patch, stack, script_folder, folder, name, flags, **arguments):
        self._stack, self._folder = stack, folder
        model, tensors = bridge.checkpoint("qwen3_moe")
        self.chunks, self.copies = bridge.build(model.config, tensors, "expert"), dict(tensors)
        self.live = dict(tensors)

        stock = self._plant_updaters(patch, name) | {"forward_only": logits, "train": logits}
        frameworks.plant(patch, name, "utils.distributed_utils", get_gloo_group=lambda: dist.group.WORLD)
        frameworks.plant(patch, "ray", None, get=lambda value: value)
        arguments |= {"hf_checkpoint": str(folder), "rollout_external": True}
        self.args = frameworks.launch(patch, script_folder, name, flags, stock, **arguments)

        pkgutil.resolve_name(":".join(self.args.custom_megatron_init_path.rsplit(".", 1)))(self.args)
        self.actor = sys.modules[f"{name}.{frameworks.ACTOR}"]
        self.updater = self._make_updater()
        self.start_engine()

    def _plant_updaters(self, patch, name):
        iterators = SimpleNamespace(create=lambda **_: SimpleNamespace(get_hf_weight_chunks=gathered))
        package = "backends.megatron_utils.update_weight"
        frameworks.plant(patch, name, f"{package}.hf_weight_iterator_base", HfWeightIteratorBase=iterators)
        frameworks.plant(patch, name, f"{package}.common", named_params_and_buffers=lambda *_, **__: self.live.items())
        return {"UpdateWeightFromTensor": None, "UpdateWeightFromDistributed": None}

    def _make_updater(self):
        make = self.actor.UpdateWeightFromTensor if self.args.colocate else self.actor.UpdateWeightFromDistributed
        return make(self.args, self.chunks, lambda: self.copies, model_name="qwen3moe", quantization_config={})

    def start_engine(self):
        self.engine = qrefit.EmbeddedEngine(self._folder, RECIPE, device="cpu")
        self.server = self._stack.enter_context(http_engine.serving(self.engine))
        SERVERS.append(self.server)

    def urls(self):
        urls = [None, None]
        dist.all_gather_object(urls, self.server.url)
        return urls

    def connect(self):
        self.updater.connect_rollout_engines([*map(frameworks.handle, self.urls())], None, engine_gpu_offsets=[0, 1])

    def scales_in_use(self):
        return {2.0**exponent for exponent in getattr(self.chunks[0], OWNER).state().in_use.values()}

    def served_scales(self):
        return {float(each.max()) for name, each in self.engine.live_tensors().items() if name.endswith("input_scale")}

    def serves(self, tensors):
        cold = qrefit.EmbeddedEngine(self._folder, RECIPE, device="cpu")
        with qrefit.connect(cold) as link:
            link.sync(tensors)
        return not differing(live_bytes(self.engine), live_bytes(cold))


class ProtocolJob(Job):
    """In a miles that has a `WeightUpdater`. It calls that as the actor of the same commit would."""

    def __init__(self, checkout, *args, **arguments):
        self._checkout = checkout
        super().__init__(*args, **arguments)

    def _plant_updaters(self, patch, name):
        return {"WeightUpdater": weight_updaters.plant_updater(patch, self._checkout)}

    def _make_updater(self):
        def make_iterator(args, model, *, required_placement, quantization_config, **_):
            assert required_placement.gather_pp and quantization_config is None
            streams = dict.fromkeys(("iter_hf_weights", "iter_hf_base_weights"), gathered)
            return SimpleNamespace(placement=required_placement, weight_update_selector="all", **streams)

        return self.actor.WeightUpdater(
            self.args,
            self.chunks,
            weights_getter=lambda: self.copies,
            model_name="qwen3moe",
            quantization_config={"quant_method": "fp8"},
            iterator_factory=make_iterator,
            parallel_state=None,
            is_lora=False,
        )

    def connect(self):
        wanted = inspect.signature(self.updater.connect_rollout_engines).parameters
        if "rollout_engine_lock" in wanted:
            engines = [frameworks.handle(url) for url in self.urls()]
        else:
            engines = [SimpleNamespace(server_url=url) for url in self.urls()]
        known = {"engine_gpu_counts": [1, 1], "engine_gpu_offsets": [0, 1], "engine_cell_ids": ["a", "b"]}
        known |= {"rollout_engines": engines, "rollout_engine_lock": None}
        self.updater.connect_rollout_engines(**{name: known[name] for name in wanted})
        if hasattr(self.updater, "is_rollout_engines_fresh"):
            assert self.updater.is_rollout_engines_fresh()
            self.updater.mark_engine_connection_stale()  # The next `connect` must clear it.

    def update(self, version):
        """The updater counts versions itself, or is told each."""
        if inspect.signature(self.updater.update_weights).parameters:
            self.updater.update_weights(weight_version=version)
        else:
            self.updater.update_weights()
            assert self.updater.weight_version == version


@pytest.fixture(params=[None, *weight_updaters.CHECKOUTS], ids=lambda checkout: checkout or "stand-in")
def start_with_protocol(request, monkeypatch, stack, tmp_path, folder):
    def start(flags, **arguments):
        return ProtocolJob(request.param, monkeypatch, stack, tmp_path, folder, "miles", flags, **arguments)

    return start


@pytest.fixture
def start(monkeypatch, stack, tmp_path, folder):
    return lambda *args, **arguments: Job(monkeypatch, stack, tmp_path, folder, *args, **arguments)


def doubled(tensors):
    return {name: 2 * tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("name", "arguments", "leaders"),
    [
        ("slime", {"colocate": True}, {0, 1}),
        ("slime", {"colocate": True, "prefill_num_servers": 1}, {0}),
        ("miles", {}, {0}),
    ],
)
def test_an_update_reaches_every_engine_and_one_that_replaces_it(start, monkeypatch, name, arguments, leaders):
    job = start(name, "--link bucket_bytes=200000", custom_megatron_init_path=f"{__name__}.own_init", **arguments)
    assert CALLS[-1] is job.args and not job.updater.is_rollout_engines_fresh()
    syncs, sync = [], qrefit.Link.sync
    monkeypatch.setattr(qrefit.Link, "sync", lambda *args, **kwargs: syncs.append(1) or sync(*args, **kwargs))
    job.connect()
    job.updater.update_weights()
    assert bool(syncs) == (dist.get_rank() in leaders) and job.updater.is_rollout_engines_fresh()

    if dist.get_rank() == 1:
        job.start_engine()
    job.connect()
    job.copies = doubled(job.copies)
    job.updater.update_weights()
    assert job.engine.version == job.updater.weight_version == 2 and job.serves(job.copies)
    metrics = job.updater.pop_metrics()
    assert metrics["perf/qrefit_version"] == 2 and min(metrics.values()) > 0 and not job.updater.pop_metrics()


def test_miles_is_read_in_place_if_it_keeps_no_copies(start):
    job = start("miles", "")
    job.connect()
    job.copies, job.live = {}, doubled(job.live)
    job.updater.update_weights()
    assert job.serves(job.live)


def test_a_leaders_failure_is_raised_on_every_rank_and_the_next_update_mends_it(start):
    job = start("slime", "")
    job.connect()
    good = job.copies
    job.copies = {"model.unknown.weight": good[NORM], **good}  # Rank 1 is then still at the start of its stream.
    with pytest.raises(qrefit.SyncError, match=r"model\.unknown\.weight"):
        job.updater.update_weights()
    job.copies = good
    job.updater.update_weights()
    assert job.engine.version == 1


def test_an_error_of_the_converter_is_raised_as_it_is(start):
    def unknown():
        yield from list(job.live.items())[:3]
        raise KeyError("decoder.strange")

    job = start("slime", "")
    job.connect()
    job.copies = SimpleNamespace(items=unknown)
    with pytest.raises(KeyError, match=r"decoder\.strange"):
        job.updater.update_weights()


def test_external_engines_must_have_the_recipe(start):
    with pytest.raises(qrefit.QrefitError, match="is not the engine's"):
        start("slime", "--moe fp8").connect()


def test_only_the_policy_has_qat_and_its_scales_arrive_while_the_trainer_sleeps(start, monkeypatch):
    job = start("slime", "--qat", colocate=True)
    plain = logits(job.chunks)
    job.connect()
    for other in ("ref_", "teacher_"):
        assert torch.equal(job.actor.forward_only(job.chunks, store_prefix=other), plain)
    assert not torch.equal(job.actor.train(job.chunks), plain)

    peaks = Site.peaks
    monkeypatch.setattr(Site, "peaks", lambda site: peaks(site) and pytest.fail("It has read unmapped memory."))
    job.updater.update_weights()
    assert job.served_scales() == job.scales_in_use() != {1.0}


@pytest.mark.parametrize(("colocate", "leaders"), [(True, {0, 1}), (False, {0})])
def test_as_miles_s_protocol_it_refits_every_engine_and_one_that_replaces_it(start_with_protocol, colocate, leaders):
    job = start_with_protocol("", colocate=colocate, custom_megatron_init_path=f"{__name__}.own_init")
    assert CALLS[-1] is job.args
    job.connect()
    assert job.updater.protocol.is_sender == (dist.get_rank() in leaders)
    job.update(1)

    if dist.get_rank() == 1:
        job.start_engine()
    job.connect()
    job.copies = doubled(job.copies)
    job.update(2)
    assert job.engine.version == 2 and job.serves(job.copies)
    assert job.updater.pop_metrics()["perf/qrefit_version"] == 2 and not job.updater.pop_metrics()


def test_as_miles_s_protocol_it_raises_on_every_rank_and_counts_no_version(start_with_protocol):
    job = start_with_protocol("")
    job.connect()
    good = job.copies
    job.copies = {"model.unknown.weight": good[NORM], **good}
    with pytest.raises(qrefit.SyncError, match=r"model\.unknown\.weight"):
        job.update(1)
    job.copies = good
    job.update(1)
    assert job.engine.version == 1


def test_as_miles_s_protocol_it_gives_the_policy_qat_and_sends_its_scales(start_with_protocol):
    job = start_with_protocol("--qat")
    plain = logits(job.chunks)
    job.connect()
    assert torch.equal(job.actor.forward_only(job.chunks, store_prefix="ref_"), plain)
    assert not torch.equal(job.actor.train(job.chunks), plain)
    job.update(1)
    assert job.served_scales() == job.scales_in_use() != {1.0}
