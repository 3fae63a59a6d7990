"""Sends a signal, raises or dawdles at a chosen step of a sync. A test orders it through a file, and a rank does it."""

import json
import os
import time
from pathlib import Path


def arm(folder, op, *, skip=0, rank=0, **action):
    """The action is a `signal` for `pid`, some `seconds` of delay, or an `error`. It strikes once, before the step."""
    disarm(folder)
    (folder / "order").write_text(json.dumps({"op": op, "skip": skip, "rank": rank, **action}))
    (folder / "order").rename(folder / "armed")


def disarm(folder):
    for name in ("armed", "struck"):
        (folder / name).unlink(missing_ok=True)


def struck(folder):
    """When it struck, by `time.time`, or None."""
    return (folder / "struck").stat().st_mtime if (folder / "struck").exists() else None


def plant(folder, get_rank):
    """Call it in the ranks' processes."""
    from qrefit import SyncError
    from qrefit._transaction import Rank

    handle, rebuild, armed = Rank.handle, Rank._rebuild, Path(folder, "armed")
    announced = None

    def strike(op):
        """Returns the error that is ordered, if any."""
        try:
            order = json.loads(armed.read_text())
        except (FileNotFoundError, ValueError):  # The other rank may be writing it.
            return None
        if order["op"] != op or order["rank"] != get_rank():
            return None
        if order["skip"]:
            armed.write_text(json.dumps(order | {"skip": order["skip"] - 1}))
            return None
        armed.unlink()
        Path(folder, "struck").touch()
        if "signal" in order:
            os.kill(order["pid"], order["signal"])
        time.sleep(order.get("seconds", 0))
        return order.get("error")

    def striking(self, message):
        nonlocal announced
        announced = message.get("number")
        error = strike(f"image_{message['action']}" if "action" in message else message["op"])
        return {"error": error} if error else handle(self, message)

    def striking_onward(self, number, cargos):
        """A round that a rank goes on with by itself counts as a step."""
        if number != announced and (error := strike("rebuild")):
            raise SyncError(error)
        return rebuild(self, number, cargos)

    Rank.handle, Rank._rebuild = striking, striking_onward
