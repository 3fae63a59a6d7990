"""The progress bar of a link's first sync, which also compiles kernels and learns the engine's layouts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


@contextmanager
def progress_bar(done: Callable[[], float | None]) -> Iterator[None]:
    """On a terminal, once the block has taken a while. `done` gives the share that has been sent, if any has."""
    console, over = Console(stderr=True), threading.Event()

    def show() -> None:
        if over.wait(_QUIET_SECONDS):
            return
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
            task = bar.add_task("qrefit: preparing the first sync", total=None)
            while not over.wait(_REFRESH_SECONDS):
                if (share := done()) is not None:
                    bar.update(task, description="qrefit: sending weights", total=1, completed=share)

    if not console.is_terminal:
        yield
        return
    thread = threading.Thread(target=show, name="qrefit-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
