"""`qrefit status`. It does without torch, so that a script can call it often."""

from contextlib import closing
from datetime import datetime
from typing import Annotated, Any

import typer

from qrefit._cli.options import Json
from qrefit._cli.push import ApiKey
from qrefit._cli.reporting import out, print_json, printable
from qrefit._transport.http import HttpEndpoint

Urls = Annotated[list[str], typer.Argument(metavar="URL...", help="Servers, such as http://127.0.0.1:30000.")]
_PATIENCE_SECONDS = 20


def _ask(url: str, api_key: str | None) -> dict[str, Any]:
    with closing(HttpEndpoint(url, api_key, _PATIENCE_SECONDS)) as endpoint:
        try:
            reply = endpoint.call({"op": "status", "lease": _PATIENCE_SECONDS / 2}, timeout=_PATIENCE_SECONDS)
        except OSError as error:
            reply = {"error": f"It cannot be reached: {error}."}
    if "error" in reply:
        reply = {"state": "unknown", "version": None, "reason": reply["error"]}
    return {"name": endpoint.name} | {key: value for key, value in reply.items() if key != "qrefit"}


def _when(event: dict[str, Any]) -> str:
    return datetime.fromtimestamp(event["time"]).astimezone().isoformat(" ", "seconds")


def _lines(engine: dict[str, Any]) -> dict[str, str]:
    lines = {"Reason": engine["reason"]}
    if "counts" not in engine:
        return lines
    recipe, ranks, counts = engine["recipe"], engine["ranks"], engine["counts"]
    lines["Recipe"] = ", ".join(f"{name}={value}" for name, value in recipe.items() if value not in (None, []))
    lines["Ranks"] = f"{len(ranks)} on {', '.join(dict.fromkeys(rank['hostname'] for rank in ranks))}"
    lines["Syncs"] = "{syncs} committed, {failures} failed ({rollbacks} rolled back, {lost_leases} lost leases)".format(
        **counts
    )
    if sync := engine["last_sync"]:
        lines["Last sync"] = (
            f"version {sync['version']} at {_when(sync)}: {sync['received_bytes'] / 1e6:,.1f} MB in "
            f"{sync['seconds']:.2f} s, paused for {sync['pause_seconds']:.2f} s"
        )
    if error := engine["last_error"]:
        lines["Last error"] = f"at {_when(error)}: {error['message']}"
    return lines


def status(urls: Urls, api_key: ApiKey = None, json: Json = False) -> None:
    """Show what servers hold, and how their last syncs went. Exits 1 if one is blocked or does not answer."""
    engines = [_ask(url, api_key) for url in urls]
    if json:
        print_json({"engines": engines})
    else:
        for engine in engines:
            version = "" if engine["version"] is None else f", version {engine['version']}"
            out.print(printable(f"{engine['name']}: {engine['state']}{version}"), soft_wrap=True)
            for label, text in _lines(engine).items():
                if text:
                    out.print(f"  {label:10}  {printable(text)}", soft_wrap=True)
    if any(engine["state"] in ("blocked", "unknown") for engine in engines):
        raise typer.Exit(1)
