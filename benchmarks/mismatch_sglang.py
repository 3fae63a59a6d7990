"""The mismatch of real SGLang 1.0.1 servers, one for each format, and the operations that cause it.

    python benchmarks/mismatch_model.py model && python benchmarks/mismatch_sglang.py model results

The figures are those of `qrefit mismatch --url`. This script also starts the servers, all at once on one device, and
scores the FP8 formats' samples with other roundings of the activations. `results/results.json` has every figure.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import mismatch_operations as operations
import torch

ENGINES = {
    "bf16": "",
    "fp8": "--linear fp8 --moe fp8",
    "fp8-triton": "--linear fp8 --moe fp8 --fp8-gemm-backend triton --moe-runner-backend triton",
    "mxfp8": "--linear mxfp8 --moe mxfp8",
    "mxfp4": "--moe mxfp4",
    "nvfp4": "--moe nvfp4",
    "int4": "--moe int4",
}
BATCH = 64
FLAGS = (
    "--skip-tokenizer-init --skip-server-warmup --sampling-backend pytorch --grammar-backend none --sleep-on-idle "
    f"--max-total-tokens 16384 --max-running-requests {BATCH} "
    "--disable-prefill-cuda-graph --disable-radix-cache"
)
DEVICE_FLAGS = {
    # SGLang records routing in memory that it registers with CUDA, so a CPU server cannot.
    "cuda": f"--attention-backend triton --mem-fraction-static 0.5 --cuda-graph-bs-decode {BATCH} "
    "--enable-return-routed-experts",
    "cpu": "--device cpu --attention-backend torch_native --disable-overlap-schedule --disable-decode-cuda-graph",
}


class Server:
    """`qrefit serve` on loopback, in a process group of its own."""

    def __init__(self, name: str, model: Path, device: str, folder: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.name, self.url, self.folder = name, f"http://127.0.0.1:{port}", folder
        layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
        command = [sys.executable, "-c", "from qrefit._cli import main; main()", "serve", str(model)]
        command += f"{ENGINES[name]} {FLAGS} {DEVICE_FLAGS[device]} --port {port}".split()
        command += ["--forward-hooks", operations.hook_flag(folder, layers)]
        path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parent)])
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": path}, start_new_session=True
            )

    def wait(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self._process.poll() is None:
            with suppress(OSError), direct.open(f"{self.url}/model_info", timeout=60):
                return
            time.sleep(0.3)
        raise RuntimeError(f"The {self.name} server ended.")

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def measure(servers: list[Server], options: argparse.Namespace) -> bool:
    # The servers are starting while these are imported.
    from qrefit._cli.reporting import out
    from qrefit._mismatch.prompts import read_prompts
    from qrefit._mismatch.report import as_json, recipe_table
    from qrefit._mismatch.server import sample_server
    from qrefit._mismatch.study import Rollout, Study
    from qrefit._mismatch.trainer import with_qat

    prompts = read_prompts(options.model / "prompts.jsonl")
    study = Study(options.model, prompts, sequences=options.sequences, max_tokens=options.max_tokens, batch_size=BATCH)
    model, lock, started = study.trainer, Lock(), time.monotonic()
    results, document = {}, {}

    def run(server: Server) -> None:
        server.wait()
        print(f"{server.name} listens after {time.monotonic() - started:.0f} s", flush=True)
        with lock:
            recipe = study.prepare_server(server.url)
        rollout = study.sample_server(server.url, recipe)
        text = [token for sample in rollout.samples for token in sample.prompt + sample.tokens][: operations.TOKENS]
        prefill = replace(study.sampling, prompts=[text], max_tokens=1)
        sample_server(server.url, None, prefill, model.config.num_hidden_layers)
        with lock:
            examine(server.name, server, rollout)
            others = {"weights only": False} if recipe.linear else {}
            others |= {"MX scales": True} if recipe.activations == "float_scales" else {}
            for label, activations in others.items():
                other = replace(rollout, recipe=replace(recipe, activations=activations))
                examine(f"{server.name}, {label}", server, other)
        print(f"{server.name} is done after {time.monotonic() - started:.0f} s", flush=True)

    def examine(name: str, server: Server, rollout: Rollout) -> None:
        results[name] = replace(study.result(rollout), name=name)
        with with_qat(model, rollout.recipe):
            document[name] = as_json(results[name]) | {"operations": operations.differences(model, server.folder)}
        (options.results / "results.json").write_text(json.dumps(document, indent=1))

    good = True
    with ThreadPoolExecutor(len(servers)) as pool:
        running = {pool.submit(run, server): server for server in servers}
        for future in as_completed(running):
            if error := future.exception():
                good = False
                traceback.print_exception(error, limit=-3)
                print((running[future].folder / "log").read_text(errors="replace")[-2500:], flush=True)
    if "bf16" in results:
        out.print(recipe_table(results["bf16"], [results[name] for name in sorted(results) if name != "bf16"]))
    print("Difference between an operation's outputs, given one input. With QAT; the mean of the layers.")
    for name, found in sorted(document.items()):
        errors = found["operations"].items()
        print(f"{name:25}", *(f"{operation} {sum(each) / len(each):.3%} " for operation, each in errors))
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder that mismatch_model.py wrote")
    parser.add_argument("results", type=Path, help="a folder to write to")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--sequences", type=int, default=2048)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with ExitStack() as stack:
        servers = []
        for name in options.engines:
            servers.append(Server(name, options.model, device, Path(stack.enter_context(TemporaryDirectory()))))
            stack.callback(servers[-1].stop)

        def stop(*_: object) -> None:
            for server in servers:
                server.stop()

        # The servers are in groups of their own, so a signal to this process does not reach them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        sys.exit(0 if measure(servers, options) else 1)


if __name__ == "__main__":
    main()
