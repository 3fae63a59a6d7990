"""Slower paths that a receiver took. They go to the trainer, since an engine's log is often switched off."""


class Notices:
    """One notice for each kind of cause, however many layers or syncs it concerns."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._waiting: list[str] = []

    def add(self, template: str, *values: object) -> None:
        if template not in self._kinds:
            self._kinds.add(template)
            self._waiting.append(template.format(*values))

    def take(self) -> list[str]:
        waiting, self._waiting = self._waiting, []
        return waiting
