"""Runs SGLang's HTTP server in this process."""

import logging
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from qrefit._connect import connect
from qrefit._errors import QrefitError, RecipeError
from qrefit._weights import Checkpoint
from qrefit._weights.widened import open_source
from qrefit.engines.sglang._settings import LOADER

LISTEN_SECONDS = 60
logger = logging.getLogger("qrefit")


def serve(arguments: Mapping[str, Any]) -> None:
    """Serves what `launch_args` returned, until the process is told to stop."""
    arguments = {"host": "127.0.0.1", **arguments}
    refittable = LOADER in (arguments.get("custom_weight_loader") or ())
    checkpoint = None
    if refittable and arguments.get("use_ray"):
        raise RecipeError("qrefit serve starts SGLang's HTTP server. Leave out --use-ray.")
    if refittable and arguments.get("load_format") == "dummy":
        checkpoint = open_source(arguments["model_path"], arguments.get("revision"))

    from sglang.srt.plugins import load_plugins

    load_plugins()  # Before the server's module is bound to functions that hooks replace.
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils import kill_process_tree

    server_args = ServerArgs(**arguments)
    if hasattr(server_args, "resolve_once"):
        server_args.resolve_once()
    key = arguments.get("admin_api_key") or arguments.get("api_key")
    started = None if checkpoint is None else _first_sync(server_args.url(), key, checkpoint)
    try:
        launch_server(server_args, launch_callback=started)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def _first_sync(url: str, key: str | None, checkpoint: Checkpoint) -> Callable[[], None]:
    def run() -> None:
        try:
            _wait_for_listener(url)
            with connect(url, api_key=key) as link:
                report = link.sync(checkpoint)
        except (QrefitError, OSError) as error:
            logger.warning("The first sync failed, so the engine is blocked until `qrefit push` succeeds: %s", error)
        else:
            print(f"qrefit: {url} serves {checkpoint.folder} as version {report.version}", flush=True)

    return run


def _wait_for_listener(url: str) -> None:
    """With no warm-up to wait for, SGLang calls back just before it listens."""
    address, deadline = urlsplit(url), time.monotonic() + LISTEN_SECONDS
    while True:
        try:
            socket.create_connection((address.hostname, address.port or 80), timeout=5).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
