"""What every engine promises, in terms of `qrefit.connect` and the census of its live storage.

Each check takes a `Subject` that serves A, and leaves it so. One engine can therefore take them all, in any order.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

import qrefit
from qrefit._receiver.layer import Layer

LAYER = "model.layers.1"
WEIGHT = f"{LAYER}.self_attn.o_proj.weight"
SMALL_BUCKETS = {"bucket_bytes": 1}


@contextlib.contextmanager
def fault_in_this_process(armed=lambda: True):
    """The engine fails right after it has written `LAYER`."""
    refit = Layer.refit

    def failing(self, image):
        refit(self, image)
        if self.site.name == LAYER and armed():
            raise RuntimeError("injected")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layer, "refit", failing)
        yield


def _census(link):
    """For each live tensor, its addresses and its hashes in all ranks."""
    ranks = link._census()
    return {name: tuple(zip(*(rank[name] for rank in ranks), strict=True)) for name in ranks[0]}


@dataclass
class Subject:
    engine: Any  # What `connect` takes.
    weights: list[dict]  # A and B, under the checkpoint's names and in layer order.
    cold: list[dict[str, tuple]]  # For each, the `hashes` of another engine that was started on it.
    request: Callable[[], Any]  # Raises EngineBlocked if the engine refuses.
    fault: Callable[[], Any] = fault_in_this_process
    api_key: str | None = None
    changes: Callable[[str], bool] = lambda name: False  # Whether requests write to this tensor.

    def connect(self, **options):
        return qrefit.connect(self.engine, api_key=self.api_key, **options)

    def census(self, link):
        return {name: each for name, each in _census(link).items() if not self.changes(name)}

    def differing(self, link, which):
        """The live tensors that are not those of a cold load of A (0) or B (1)."""
        live = {name: digest for name, (_, digest) in self.census(link).items()}
        cold = {name: digest for name, digest in self.cold[which].items() if not self.changes(name)}
        return sorted(name for name in live.keys() | cold.keys() if live.get(name) != cold.get(name))


def hashes(engine, **options):
    with qrefit.connect(engine, **options) as link:
        return {name: digest for name, (_, digest) in _census(link).items()}


def a_request_through(local):
    def request():
        with local.request():
            pass

    return request


def syncs_equal_cold_loads_at_the_same_addresses(subject):
    with subject.connect() as link:
        before = subject.census(link)
        assert subject.differing(link, 0) == [] and subject.differing(link, 1) != []
        for version, which in enumerate((0, 1, 0), 41):
            assert link.sync(subject.weights[which], version=version).version == version
            assert subject.differing(link, which) == []
            assert {n: each[0] for n, each in subject.census(link).items()} == {n: e[0] for n, e in before.items()}
            subject.request()


def a_fault_is_rolled_back(subject):
    with subject.connect(**SMALL_BUCKETS) as link:
        link.sync(subject.weights[0], version=7)
        before = subject.census(link)
        with subject.fault(), pytest.raises(qrefit.SyncError, match=r"injected.*still serves version 7"):
            link.sync(subject.weights[1])
        assert subject.census(link) == before
        subject.request()
        assert link.sync(subject.weights[1]).version == 8 and subject.differing(link, 1) == []
        link.sync(subject.weights[0])


def without_a_rollback_a_fault_blocks_until_a_sync_succeeds(subject):
    with subject.connect(on_failure="block") as link:
        with subject.fault(), pytest.raises(qrefit.SyncError, match=r"injected.*blocked"):
            link.sync(subject.weights[1])
        assert subject.differing(link, 0) != [] and subject.differing(link, 1) != []
        with pytest.raises(qrefit.EngineBlocked, match="until a sync succeeds"):
            subject.request()
        link.sync(subject.weights[0])
        assert subject.differing(link, 0) == []
        subject.request()


def a_missing_tensor_is_named_and_changes_nothing(subject):
    with subject.connect(**SMALL_BUCKETS) as link:
        before = subject.census(link)
        # A stream shows its gap only at its end, when the other layers are already written.
        stream = (pair for pair in subject.weights[1].items() if pair[0] != WEIGHT)
        with pytest.raises(qrefit.SyncError, match=rf"{WEIGHT} is missing.*Nothing changed"):
            link.sync(stream)
        assert subject.census(link) == before
        subject.request()


def a_repeated_message_is_applied_once(subject):
    with subject.connect(**SMALL_BUCKETS) as link, pytest.MonkeyPatch.context() as patch:
        version = link.sync(subject.weights[0]).version
        endpoint, repeated = link._replicas[0].endpoint, set()
        call = endpoint.call

        def twice(message, payload=b""):
            first = call(message, payload)
            if message["op"] in ("begin", "round", "commit"):
                assert call(message, payload) == first
                repeated.add(message["op"])
            return first

        patch.setattr(endpoint, "call", twice)
        assert link.sync(subject.weights[1]).version == version + 1
        assert repeated == {"begin", "round", "commit"} and subject.differing(link, 1) == []
        assert link.sync(subject.weights[0]).version == version + 2


def verify_names_what_differs_and_changes_nothing(subject):
    with subject.connect() as link:
        before, (a, b) = subject.census(link), subject.weights
        assert link.verify(a) == []
        named = link.verify(a | {WEIGHT: b[WEIGHT]})
        assert named and all(name.startswith(WEIGHT.removesuffix("weight")) for name in named)
        assert link.verify(b) == subject.differing(link, 1)
        assert subject.census(link) == before


def staged_and_delta_syncs_equal_cold_loads(subject):
    for mode in ("staged", "delta"):
        with subject.connect(**{mode: True}) as link:
            for which in (1, 0):
                link.sync(subject.weights[which])
                assert subject.differing(link, which) == []
            with subject.fault(), pytest.raises(qrefit.SyncError, match="injected"):
                link.sync(subject.weights[1])
            link.sync(subject.weights[0])
            assert subject.differing(link, 0) == []
            subject.request()


CHECKS = {
    check.__name__: check
    for check in (
        syncs_equal_cold_loads_at_the_same_addresses,
        a_fault_is_rolled_back,
        without_a_rollback_a_fault_blocks_until_a_sync_succeeds,
        a_missing_tensor_is_named_and_changes_nothing,
        a_repeated_message_is_applied_once,
        verify_names_what_differs_and_changes_nothing,
        staged_and_delta_syncs_equal_cold_loads,
    )
}


def check_all(subject):
    for check in CHECKS.values():
        check(subject)
