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
    from qrefit._transaction import Rank

    handle, armed = Rank.handle, Path(folder, "armed")

    def striking(self, message):
        try:
            order = json.loads(armed.read_text())
        except (FileNotFoundError, ValueError):  # The other rank may be writing it.
            order = {}
        op = f"image_{message['action']}" if "action" in message else message["op"]
        if order.get("op") == op and order["rank"] == get_rank():
            if order["skip"]:
                armed.write_text(json.dumps(order | {"skip": order["skip"] - 1}))
            else:
                armed.unlink()
                Path(folder, "struck").touch()
                if "error" in order:
                    return {"error": order["error"]}
                if "signal" in order:
                    os.kill(order["pid"], order["signal"])
                time.sleep(order.get("seconds", 0))
        return handle(self, message)

    Rank.handle = striking
