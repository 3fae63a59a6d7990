"""What an operator can see of an engine: its status, its log, and a long first sync."""

import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
import time
from datetime import datetime, timezone

import pytest
from rich.console import Console
from typer.testing import CliRunner

import qrefit
from qrefit._cli import app
from qrefit._link import progress
from qrefit._receiver import Receiver
from tests import rank_engine, refit, stops
from tests.http_engine import serving

SMALL = {"bucket_bytes": 300_000}


def breaking_off(seed):
    """A stream that fails once most of it has been written."""
    *pairs, _ = dict(refit.weights(seed)).items()
    yield from pairs
    raise ValueError("the disk\nis full")


def lines(caplog):
    return [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "qrefit"]


def test_the_status_and_the_log_follow_commits_and_failures(caplog):
    caplog.set_level(logging.INFO, "qrefit")
    engine, started = refit.engine(), datetime.now(timezone.utc)
    with qrefit.connect(engine, **SMALL) as link:
        [fresh] = link.status()
        assert (fresh.state, fresh.version, fresh.last_sync, fresh.last_error) == ("serving", 0, None, None)
        assert fresh.recipe == link.recipe and [rank["pid"] for rank in fresh.ranks] == [os.getpid()]
        report = link.sync(refit.weights(1), version=7)
        link.verify(refit.weights(0))
        with pytest.raises(qrefit.SyncError):
            link.sync({})
        with pytest.raises(qrefit.SyncError):
            link.sync(breaking_off(0))
        [status] = link.status()
        assert link.version == status.version == status.last_sync.version == 7
    assert status.last_sync.received_bytes == sum(report.bytes_by_rank)
    assert status.last_sync.pause_seconds == report.pause_seconds
    assert started <= status.last_sync.time <= status.last_error.time and "disk is full" in status.last_error.message
    assert [status.counts[name] for name in ("syncs", "failures", "rollbacks", "lost_leases")] == [1, 2, 1, 0]
    (level, commit), (_, refusal), (rollback_level, rollback) = lines(caplog)
    assert (level, rollback_level) == ("INFO", "WARNING") and "committed version 7" in commit
    assert "wrote nothing, and keeps version 7" in refusal and "missing" in refusal
    assert "rolled back to version 7" in rollback and "the disk is full" in rollback


def test_a_blocked_engine_says_why_and_engines_that_differ_have_no_common_version(caplog):
    first, second = refit.engine(), refit.engine()
    with qrefit.connect([first, second]) as both, qrefit.connect(first, on_failure="block", **SMALL) as link:
        with pytest.raises(qrefit.SyncError):
            link.sync(breaking_off(1))
        assert link.version is None and both.version == 0
        blocked, healthy = both.status()
        assert (blocked.state, healthy.state, both.version) == ("blocked", "serving", None)
        assert "half-way" in blocked.reason and healthy.reason is None and blocked.counts["rollbacks"] == 0
    assert [level for level, text in lines(caplog) if "blocked after a failed sync" in text] == ["ERROR"]


def test_a_lost_lease_is_counted_and_logged_once(caplog):
    engine = refit.engine()
    with qrefit.connect(engine) as link:
        terms = {"attempt": "a", "token": "t", "verify": False, "in_flight": "drain", "lease": 0.1, "shares": True}
        engine._qrefit.call({"op": "begin", "digest": link._manifest.digest, **terms})
        deadline = time.monotonic() + stops.PATIENCE
        while not link.status()[0].counts["lost_leases"]:
            assert time.monotonic() < deadline
    [(_, text)] = lines(caplog)
    assert "keeps version 0" in text and "silent for 0.1 s" in text


def test_the_status_is_answered_in_the_middle_of_a_sync(monkeypatch):
    seen, vote = [], Receiver.vote
    with serving(refit.engine()) as server, qrefit.connect(server.url) as link:
        monkeypatch.setattr(Receiver, "vote", lambda *args, **kw: seen.extend(link.status()) or vote(*args, **kw))
        assert link.sync(refit.weights(1)).version == link.version == 1
    assert [(each.state, each.version) for each in seen] == [("updating", 0)]


def test_a_stopped_rank_and_a_dead_server_are_unknown(tmp_path):
    with contextlib.closing(rank_engine.Server(tmp_path)) as server, qrefit.connect(server.url) as link:
        assert len(link.status()[0].ranks) == 2
        os.kill(server.ranks[0], signal.SIGSTOP)
        deadline = time.monotonic() + stops.PATIENCE
        while (status := link.status()[0]).state != "unknown":
            assert time.monotonic() < deadline
        assert f"rank 0 (process {server.ranks[0]}) is stopped" in status.reason
        server.close()
        assert "cannot be reached" in link.status()[0].reason and link.version is None


def test_the_command_shows_each_server_and_fails_if_one_does_not_serve():
    def run(*arguments):
        return CliRunner().invoke(app, ["status", *arguments], catch_exceptions=False)

    with serving(refit.engine()) as gone:
        pass
    with serving(refit.engine()) as server:
        code = "import atexit, sys, qrefit._cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
        first = subprocess.run([sys.executable, "-c", code, "status", server.url], capture_output=True, text=True)
        assert first.returncode == 0 and first.stdout.split()[-1] == "False"
        assert f"{server.url}: serving, version 0" in first.stdout and "moe=nvfp4" in first.stdout
        with qrefit.connect(server.url) as link:
            link.sync(refit.weights(1))
            with pytest.raises(qrefit.SyncError):
                link.sync({"[red]\x1b[2J": refit.weights(1)["model.norm.weight"]})
        text, both = run(server.url), run(server.url, gone.url, "--json")
    assert text.exit_code == 0 and "Last sync   version 1 at" in text.stdout and "[red]\\x1b[2J" in text.stdout
    states = [(each["name"], each["state"]) for each in json.loads(both.stdout)["engines"]]
    assert both.exit_code == 1 and states == [(server.url, "serving"), (gone.url, "unknown")]


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_long_first_sync_on_a_terminal_shows_a_bar(monkeypatch, terminal):
    screen, vote = io.StringIO(), Receiver.vote
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "Console", lambda stderr: Console(file=screen, force_terminal=terminal))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(Receiver, "vote", lambda *args, **kw: time.sleep(1) or vote(*args, **kw))
    with qrefit.connect(refit.engine()) as link:
        link.sync(refit.weights(1))
        shown = screen.getvalue()
        link.sync(refit.weights(0))
    assert ("sending weights" in shown and "100%" in shown) if terminal else not shown
    assert screen.getvalue() == shown
