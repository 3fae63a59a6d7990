"""A sync over HTTP into a real SGLang server, beside a bare socket that carries the same bytes.

    python benchmarks/http_sync.py                             # FP8 on this GPU
    python benchmarks/http_sync.py --layers 1 --experts 64     # BF16, where there is no GPU

The same sync through shared memory moves no bytes between processes, so the difference is what HTTP adds. Trainer and
server share this host, which leaves the network out. It needs SGLang 1.0.1.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import qrefit
from qrefit._bench.model import Shape
from qrefit._selftest.model import small_engine
from qrefit.engines.sglang import launch_args

PIECE_BYTES = 256 << 20
REPEATS = 5


def swallow(port, total):
    room = memoryview(bytearray(PIECE_BYTES))
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for _ in range(REPEATS + 1):
            left = total
            while left:
                left -= connection.recv_into(room[(total - left) % PIECE_BYTES :][:left])
            connection.send(b"!")


def bare_socket_seconds(context, total):
    piece, times = memoryview(bytearray(b"\1") * PIECE_BYTES), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=swallow, args=(listener.getsockname()[1], total))
        process.start()
        with listener.accept()[0] as connection:
            for _ in range(REPEATS + 1):
                started = time.perf_counter()
                for start in range(0, total, PIECE_BYTES):
                    connection.sendall(piece[: total - start])
                connection.recv(1)
                times.append(time.perf_counter() - started)
    process.join()
    return statistics.median(times[1:])


def run_server(arguments):
    os.setsid()
    os.dup2(2, 1)
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    server_args = ServerArgs(host="127.0.0.1", **arguments)
    server_args.resolve_once()
    launch_server(server_args)


def connect(url, server, transport):
    while server.is_alive():
        try:
            return qrefit.connect(url, transport=transport, on_failure="block")
        except qrefit.SyncError:
            time.sleep(1)
    sys.exit("The server has ended.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--tp-size", type=int, default=1)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    shape, on_gpu = Shape(options.layers, options.experts), torch.cuda.is_available()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = small_engine(cpu=not on_gpu) | {"load_format": "dummy", "port": port, "log_level": "error"}
    flags |= {"tp_size": options.tp_size, "disable_custom_all_reduce": True, "sleep_on_idle": True}
    weights, seconds = shape.weights(torch.device("cuda" if on_gpu else "cpu"), stacked=True), {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        recipe = qrefit.Recipe("fp8", "fp8") if on_gpu else qrefit.Recipe()
        server = context.Process(target=run_server, args=(launch_args(folder, recipe, **flags),))
        server.start()
        try:
            for transport in ("shm", "bytes"):
                with connect(f"http://127.0.0.1:{port}", server, transport) as link:
                    reports = [link.sync(weights) for _ in range(REPEATS + 1)][1:]
                    seconds[transport] = statistics.median(report.seconds for report in reports)
                    assert link.verify(weights) == []
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    size = reports[0].bytes_sent
    bare, added = bare_socket_seconds(context, size), seconds["bytes"] - seconds["shm"]
    print(f"{size / 1e9:.2f} GB to {options.tp_size} rank(s), medians of {REPEATS}")
    for name, each in {"bare socket": bare, "shared memory": seconds["shm"], "HTTP": seconds["bytes"]}.items():
        print(f"{name:14} {each:6.2f} s {size / each / 1e9:6.2f} GB/s")
    print(f"HTTP adds {added / bare:.1f} times the bare socket's time.")


if __name__ == "__main__":
    main()
