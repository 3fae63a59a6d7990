"""A sync that finishes in the background."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from qrefit._link.report import SyncReport

_log = logging.getLogger("qrefit")


class Pending(Future[SyncReport]):
    """Runs `finish` in a thread. `conclude` waits for the trainer's own: QAT's scales must not change within a step."""

    def __init__(self, finish: Callable[[], SyncReport], conclude: Callable[[], None]) -> None:
        super().__init__()
        self._conclusions, self._trainer = [conclude], threading.get_ident()
        self.set_running_or_notify_cancel()
        # No daemon, so a program that ends now still delivers its last weights.
        threading.Thread(target=self._run, args=(finish,), name="qrefit-sync").start()

    def _run(self, finish: Callable[[], SyncReport]) -> None:
        try:
            report = finish()
        except BaseException as error:
            _log.error("A sync in the background failed: %s", error)  # Nobody may ever ask the future.
            self.set_exception(error)
        else:
            self.set_result(report)

    def settle(self) -> None:
        """Waits, and concludes the sync. An error belongs to whoever asks for the result."""
        super().exception()
        while self._conclusions:
            self._conclusions.pop()()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if threading.get_ident() == self._trainer:
            self.settle()
        return error

    def result(self, timeout: float | None = None) -> SyncReport:
        self.exception(timeout)
        return super().result()
