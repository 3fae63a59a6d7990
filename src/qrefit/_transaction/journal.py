"""What an engine tells its operators of its syncs: a log line for each, a status, and Prometheus metrics."""

import functools
import logging
import math
import time
from typing import Any

from qrefit._transaction.transaction import Transaction
from qrefit._transport.wire import Message

_STATES = ("serving", "updating", "blocked")
_COUNTERS = {
    "syncs": "Syncs that committed.",
    "failures": "Syncs that failed, for any cause.",
    "rollbacks": "Failed syncs that had written weights, and restored the old ones.",
    "lost_leases": "Failed syncs whose trainer went silent.",
    "received_bytes": "Bytes that all ranks together took in syncs.",
}
_PAUSE_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


@functools.cache
def _metrics() -> dict[str, Any]:
    """The engines depend on this library, and must have told it by now where their processes share metrics."""
    from prometheus_client import Counter, Gauge, Histogram

    gauge = functools.partial(Gauge, multiprocess_mode="livemostrecent")
    return {name: Counter(f"qrefit_{name}", text) for name, text in _COUNTERS.items()} | {
        "version": gauge("qrefit_version", "The version of the weights. NaN while the engine is blocked."),
        "state": gauge("qrefit_state", "1 for the state that the engine is in.", ["state"]),
        "pause": Histogram("qrefit_pause_seconds", "For how long a sync held requests back.", buckets=_PAUSE_BUCKETS),
    }


class Journal:
    """An engine's record of its syncs. Lines go to the `logger` so named. With `metrics`, figures go to Prometheus."""

    def __init__(self, logger: str = "qrefit", *, metrics: bool = False) -> None:
        self._log, self._metrics = logging.getLogger(logger), _metrics() if metrics else None
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._last_sync: Message | None = None
        self._last_error: Message | None = None

    def summary(self) -> Message:
        return {"counts": dict(self._counts), "last_sync": self._last_sync, "last_error": self._last_error}

    def note_state(self, state: str, version: int | None) -> None:
        if self._metrics is not None:
            self._metrics["version"].set(math.nan if version is None else version)
            for each in _STATES:
                self._metrics["state"].labels(each).set(each == state)

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counts[name] += amount
            if self._metrics is not None:
                self._metrics[name].inc(amount)

    def note_end(self, attempt: Transaction, outcome: Message, version: int | None) -> None:
        """Of a sync. `version` is what the engine serves after it."""
        pause, seconds = outcome.get("pause_seconds", 0.0), time.monotonic() - attempt.started
        if self._metrics is not None and attempt.paused_at is not None:
            self._metrics["pause"].observe(pause)
        self._count(received_bytes=attempt.received)
        if "error" not in outcome:
            self._count(syncs=1)
            times = {"time": time.time(), "seconds": seconds, "pause_seconds": pause}
            self._last_sync = {"version": version, "received_bytes": attempt.received, **times}
            text = "qrefit committed version %d: %.1f MB in %.3f s, paused for %.3f s."
            self._log.info(text, version, attempt.received / 1e6, seconds, pause)
            return
        restored = attempt.wrote and version is not None
        self._count(failures=1, rollbacks=restored, lost_leases=attempt.lapsed)
        cause = " ".join(f"{outcome['error']} {attempt.cause or ''}".split())
        self._last_error = {"time": time.time(), "message": cause}
        if version is None:
            self._log.error("qrefit is blocked after a failed sync: %s", cause)
        else:
            done = "rolled back to" if restored else "wrote nothing, and keeps"
            self._log.warning("qrefit %s version %d: %s", done, version, cause)
