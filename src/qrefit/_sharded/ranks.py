"""A trainer's process group, and how one rank's failure reaches the others.

All that may fail on one rank alone runs under `guard`. The rank then goes on through the same collectives as the
others, up to the next `vote` or `agree`, where all of them stop.

A rank that waits for its engines is `away`, maybe beyond the group's timeout. The others wait for it in `meet`.
"""

import itertools
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from qrefit._errors import QrefitError, RecipeError, SyncError

_NAMED_RANKS = 8
_POLL_SECONDS = 0.02
_SIGN_OF_LIFE_SECONDS = 0.25


class Failure(NamedTuple):
    """What the other ranks learn of an exception."""

    kind: type[BaseException]
    text: str


class Halted(QrefitError):
    """A failure of one or more ranks. Raised on all ranks at the same point. `kind` is what the caller should get."""

    def __init__(self, text: str, kind: type[BaseException] = SyncError) -> None:
        super().__init__(text)
        self.kind = kind


def _failure(error: BaseException) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure(KeyboardInterrupt, "The call was interrupted.")
    text = str(error) if isinstance(error, QrefitError) else f"{type(error).__name__}: {error}"
    kind = type(error) if type(error) in (QrefitError, RecipeError) else SyncError
    return Failure(kind, text if text.endswith((".", "?", "!")) else f"{text}.")


def _device_of(group: Any) -> torch.device:
    """Gloo sends only from the host, and NCCL only from the rank's GPU."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is not None and backends.get(accelerator.type, "gloo") != "gloo":
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


class Ranks:
    """A trainer's process group, as one of its ranks sees it.

    Ranks are counted within the group, except in messages, which give the global ones.
    """

    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise RecipeError(
                f"group is {group!r:.80}. Give a process group that this rank belongs to, "
                "such as torch.distributed.group.WORLD or mesh.get_group()."
            )
        self.group: Any = group
        self.device = _device_of(group)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._global = dist.get_process_group_ranks(group)
        self._error: BaseException | None = None
        self._interrupts = self._told = 0
        self._turn = threading.Lock()  # Held by whichever of this rank's threads may use the group.

    def name(self, ranks: Sequence[int]) -> str:
        listed = ", ".join(str(self._global[rank]) for rank in ranks[:_NAMED_RANKS])
        more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
        return f"rank{'s' * (len(ranks) > 1)} {listed}{more}"

    def summary(self, texts: Mapping[int, str]) -> str:
        """Each different text once, with the ranks that it comes from."""
        ranks: dict[str, list[int]] = {}
        for rank, text in texts.items():
            ranks.setdefault(text, []).append(rank)
        lines = [f"On {self.name(these)}: {text}" for text, these in ranks.items()]
        if others := sorted(rank for these in list(ranks.values())[_NAMED_RANKS:] for rank in these):
            lines[_NAMED_RANKS:] = [f"There is more on {self.name(others)}."]
        return " ".join(lines)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Keeps an exception for the next vote."""
        try:
            yield
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error

    @property
    def failed(self) -> bool:
        return self._error is not None or self._interrupts > self._told

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits for the next vote, or it would leave the others in a collective. A second one does not wait."""
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def note(*_: object) -> None:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            untold, self._interrupts, self._told = self._interrupts > self._told, 0, 0
            if untold:
                raise KeyboardInterrupt

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """If a collective fails, the ranks can tell each other nothing more."""
        try:
            # NCCL sends objects from the thread's current GPU, and a new thread starts on the first.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            raise SyncError(
                f"The trainer's process group failed on {self.name([self.rank])}: {error}. "
                "Check that every rank is alive and makes this call."
            ) from error

    def _roll_call(self, away: bool, flag: bool = False) -> tuple[bool, bool]:
        """Whether any rank is away, and whether any gives the flag."""
        ballot = torch.tensor([int(away), int(flag)], device=self.device)
        self.keep_largest(ballot)
        with self._collective():
            away, flag = map(bool, ballot.tolist())
        return away, flag

    @contextmanager
    def away(self) -> Iterator[None]:
        """While the block waits for an engine, a thread answers the other ranks' `meet`, so that it cannot time out.

        The block must not use the group, and the next collective after it must be a `meet`.
        """
        back = threading.Event()

        def stand_in() -> None:
            with suppress(SyncError):  # This rank's next collective fails in the same way.
                while not back.wait(_SIGN_OF_LIFE_SECONDS):
                    with self._turn:
                        if not back.is_set():
                            self._roll_call(True)

        if self.size > 1:
            threading.Thread(target=stand_in, name="qrefit-away", daemon=True).start()
        try:
            yield
        finally:
            back.set()

    def meet(self, flag: bool = False) -> bool:
        """A collective call that waits for the ranks that are away, for as long as they live.

        Returns whether any rank gives the flag.
        """
        away, anyone = self.size > 1, flag
        with self._turn:
            while away:
                away, anyone = self._roll_call(False, flag)
        return anyone

    @contextmanager
    def in_step(self) -> Iterator[Callable[[], None]]:
        """For a block with collectives of the model's own, in which a rank that fails cannot go on to a vote.

        That rank tells the others through the group's store, and raises its own error. The function that this yields
        waits for all ranks to call it, and raises `Halted` if one has failed instead.
        """
        store: Any = self.group.get_group_store()
        topic = f"qrefit/{self.broadcast(uuid.uuid4().hex, 0)}"
        turns = itertools.count(self.size, self.size)

        def wait_for_all() -> None:
            due, deadline = next(turns), time.monotonic() + store.timeout.total_seconds()
            with self._collective():
                arrived = store.add(topic, 1)
                while arrived < due:
                    if store.check([f"{topic}/failure"]):
                        raise Halted(store.get(f"{topic}/failure").decode(), QrefitError)
                    if time.monotonic() > deadline:
                        raise RuntimeError("a rank has not come to the next forward pass")
                    time.sleep(_POLL_SECONDS)
                    arrived = store.add(topic, 0)

        try:
            yield wait_for_all
        except Halted:
            raise
        except BaseException as error:
            with suppress(RuntimeError):
                store.set(f"{topic}/failure", self.summary({self.rank: _failure(error).text}))
            raise
        wait_for_all()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values: list[Any] = [None] * self.size
        with self._collective():
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        values = [value]
        with self._collective():
            dist.broadcast_object_list(values, self._global[source], self.group, self.device)
        return values[0]

    def post(self, topic: str, future: Future[Any], writers: Sequence[int]) -> dict[int, Any]:
        """The results of the `writers`' futures. They go through the store, so another thread may use the group."""
        store: Any = self.group.get_group_store()
        while not wait([future], _SIGN_OF_LIFE_SECONDS).done:  # Shows the ranks that wait in turn that this one lives.
            with self._collective():
                store.add(f"qrefit/{topic}/signs", 1)
        value, keys = future.result(), {rank: f"qrefit/{topic}/{rank}" for rank in writers}
        signs, seen, patience = f"qrefit/{topic}/signs", 0, store.timeout.total_seconds()
        deadline = time.monotonic() + patience
        with self._collective():
            if self.rank in keys:
                store.set(keys[self.rank], pickle.dumps(value))
            # A store's own wait would lock it against this process's other threads.
            while not store.check(list(keys.values())):
                if time.monotonic() > deadline:
                    if (count := store.add(signs, 0)) == seen:
                        raise RuntimeError(f"nothing was heard of the engines on {self.name(writers)}")
                    seen, deadline = count, time.monotonic() + patience
                time.sleep(_POLL_SECONDS)
            values = {rank: pickle.loads(store.get(key)) for rank, key in keys.items()}
            if store.add(readers := f"qrefit/{topic}/readers", 1) == self.size:
                for key in (*keys.values(), readers, signs):
                    store.delete_key(key)
        return values

    def poll(self, value: Any) -> tuple[list[Any], Halted | None]:
        """Every rank's value, and the failures since the last vote."""
        error, self._error, interrupts = self._error, None, self._interrupts
        if interrupts > self._told:
            error, self._told = KeyboardInterrupt(), interrupts
        replies = self.gather((value, None if error is None else _failure(error)))
        failures: dict[int, Failure] = {rank: failure for rank, (_, failure) in enumerate(replies) if failure}
        halted = None
        if failures:
            kinds = [failure.kind for failure in failures.values()]
            text = self.summary({rank: failure.text for rank, failure in failures.items()})
            halted = Halted(text, KeyboardInterrupt if KeyboardInterrupt in kinds else kinds[0])
            halted.__cause__ = error
        return [value for value, _ in replies], halted

    def agree(self, value: Any) -> list[Any]:
        """Every rank's value. Raises `Halted` on all if one has failed."""
        values, halted = self.poll(value)
        if halted is not None:
            raise halted
        return values

    def agree_among_few(self, value: Any) -> list[Any]:
        """As `agree`, without the empty values. A gather would pad each rank's value to the size of the largest."""
        return [self.broadcast(value, rank) for rank, has in enumerate(self.agree(bool(value))) if has]

    def vote(self, *numbers: int) -> list[int]:
        """The largest of each number over the ranks, in one collective. Raises `Halted` on all if one has failed."""
        ballot = torch.tensor([int(self.failed), *numbers], dtype=torch.int64, device=self.device)
        self.keep_largest(ballot)
        with self._collective():
            failed, *largest = ballot.tolist()
        if failed:
            self.agree(None)
        return largest

    def keep_largest(self, tensor: torch.Tensor) -> None:
        with self._collective():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)

    def exchange(self, memory: torch.Tensor, sends: Mapping[int, slice], receives: Mapping[int, slice]) -> None:
        """One message for each peer, all in one batch. Unlike all-to-all, it needs no copy for each receiver."""
        operations = [
            dist.P2POp(operation, memory[where], self._global[peer], self.group)
            for operation, places in ((dist.irecv, receives), (dist.isend, sends))
            for peer, where in places.items()
        ]
        with self._collective():
            for work in dist.batch_isend_irecv(operations) if operations else ():
                work.wait()


class Alone(Ranks):
    """A trainer with no process group: a world of one rank, whose errors need telling no one and are raised at once."""

    def __init__(self) -> None:
        self.group, self.device, self.rank, self.size = None, torch.device("cpu"), 0, 1
        self._turn = threading.Lock()

    def summary(self, texts: Mapping[int, str]) -> str:
        return " ".join(texts.values())

    @contextmanager
    def guard(self) -> Iterator[None]:
        yield

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        yield

    @contextmanager
    def in_step(self) -> Iterator[Callable[[], None]]:
        yield lambda: None

    def broadcast(self, value: Any, source: int) -> Any:
        return value

    def post(self, topic: str, future: Future[Any], writers: Sequence[int]) -> dict[int, Any]:
        return {0: future.result()}

    def poll(self, value: Any) -> tuple[list[Any], Halted | None]:
        return [value], None

    def vote(self, *numbers: int) -> list[int]:
        return list(numbers)
