"""An `sglang.Engine`, whose loop runs only during a call. It ends all children of its process, so it gets its own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import qrefit
from qrefit._weights import Checkpoint
from qrefit.engines.sglang import launch_args
from tests.sglang.harness import cpu_flags
from tests.stops import LEASE, SLACK


@pytest.mark.sweep
def test_an_unread_stream_and_a_stopped_rank(checkpoints):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    subprocess.run([sys.executable, __file__, *checkpoints("qwen3_moe")], env=environment, timeout=800, check=True)


def main(first, second):
    import sglang

    engine = sglang.Engine(**launch_args(first, qrefit.Recipe(), **cpu_flags(sleep_on_idle=True)))

    def generate(tokens=4, **options):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return engine.generate(input_ids=[3, 4, 5], sampling_params=sampling, **options)

    with qrefit.connect(engine, lease_seconds=LEASE) as link:
        assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL  # SGLang's, as after a first request.
        before, stream = generate()["output_ids"], generate(30, stream=True)
        next(stream)
        link.sync(Checkpoint(second))
        last = list(stream)[-1]["meta_info"]
        assert (last["completion_tokens"], last["weight_version"]) == (30, "0")
        after = generate()["output_ids"]
        assert after != before

    rank = next(child for child in psutil.Process().children() if "sched" in child.cmdline()[0])

    def weights():
        for name, tensor in Checkpoint(first).items():
            if name == "model.layers.1.self_attn.o_proj.weight":
                rank.send_signal(signal.SIGSTOP)
            yield name, tensor

    with qrefit.connect(engine, lease_seconds=LEASE, bucket_bytes=1) as link:
        started = time.monotonic()
        with pytest.raises(qrefit.SyncError, match=r"rank 0 .* has been stopped"):
            link.sync(weights())
        assert time.monotonic() - started < 2 * LEASE + SLACK
        rank.send_signal(signal.SIGCONT)
        assert generate()["output_ids"] == after  # This call runs the loop, and so lets the rollback through.
        link.sync(Checkpoint(first))
        assert generate()["output_ids"] == before
    engine.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
