"""Full, staged and delta syncs over a throttled link, and the longest gap between a streaming client's tokens.

    qrefit serve MODEL --moe mxfp4 --port 30000
    python benchmarks/slow_link.py MODEL 30000

The trainer's traffic goes through a relay on loopback that holds it to the given rate. The client's does not.
The weights differ by a simulated Adam step of 1e-6. The server's weights are replaced.
"""

import argparse
import contextlib
import itertools
import socket
import statistics
import threading
import time

import requests
import torch

import qrefit
from qrefit._bench.delta import after_one_step
from qrefit._weights import Checkpoint


def pump(source, target, bytes_per_second):
    free_at = 0.0
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            # Idle time earns at most 10 ms of credit.
            free_at = max(free_at, time.monotonic() - 0.01) + len(data) / bytes_per_second
            time.sleep(max(free_at - time.monotonic(), 0))
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def relay(port, bytes_per_second):
    listener = socket.create_server(("127.0.0.1", 0))

    def accept():
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in (ends, ends[::-1]):
                pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(*pair, bytes_per_second), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def longest_gap(port, action):
    """Runs `action` while one request streams. Returns its result, and the longest wait for a token."""
    body = {"input_ids": list(range(5, 21)), "sampling_params": {"max_new_tokens": 480, "ignore_eos": True}}
    times, over = [], threading.Event()

    def stream():
        while not over.is_set():
            with requests.post(f"http://127.0.0.1:{port}/generate", json=body | {"stream": True}, stream=True) as reply:
                for line in reply.iter_lines(chunk_size=None):
                    times.extend([time.monotonic()] * line.startswith(b"data: {"))
                    if over.is_set():
                        return

    client = threading.Thread(target=stream)
    client.start()
    while len(times) < 3:
        time.sleep(0.01)
    result, count = action(), len(times)
    while len(times) < count + 2:
        time.sleep(0.01)
    over.set()
    client.join()
    return result, max(later - earlier for earlier, later in itertools.pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("port", type=int)
    parser.add_argument("--gbit", type=float, default=1)
    parser.add_argument("--api-key")
    options = parser.parse_args()
    torch.manual_seed(0)
    before = {name: tensor.clone() for name, tensor in Checkpoint(options.model).items()}
    versions, url = [before, after_one_step(before, 1e-6)], relay(options.port, options.gbit * 1e9 / 8)
    print(f"With no sync, the longest gap is {longest_gap(options.port, lambda: time.sleep(3))[1]:.2f} s.\n")
    print("| Sync | MB | Seconds | Pause, s | Longest gap, s |\n" + "|---" * 5 + "|")
    for name, mode in {"plain": {}, "staged": {"staged": True}, "delta": {"delta": True}}.items():
        with qrefit.connect(url, transport="bytes", in_flight="continue", api_key=options.api_key, **mode) as link:
            link.sync(versions[0])
            runs = [longest_gap(options.port, lambda step=step: link.sync(versions[step % 2])) for step in (1, 2, 3)]
            assert not link.verify(versions[1])
        rows = [(report.bytes_sent / 1e6, report.seconds, report.pause_seconds, gap) for report, gap in runs]
        print(f"| {name} |", " | ".join(f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True)), "|")


if __name__ == "__main__":
    main()
