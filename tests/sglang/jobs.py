"""What only a GPU can run of the launches of RL jobs: python -m tests.sglang.jobs [mtp] [eplb] [hicache]

Each takes syncs under a load of requests. Every answer must be one version's, as transformers computes it, memory must
stay flat, and a fault on the last rank must leave the old version. With `mtp`, a refitted draft must also be accepted
as often as a cold load's. `cpu` is the same on a launch that a CPU can run. Ranks may share one GPU.
"""

import argparse
import contextlib
import itertools
import queue
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

import qrefit
from qrefit.engines.sglang import launch_args
from tests.sglang import servers, tiny_drafts

FP8 = qrefit.Recipe("fp8", "fp8")
SHARING = {"device": "cuda", "disable_custom_all_reduce": True, "mem_fraction_static": 0.95}
MTP = tiny_drafts.CHAIN | {"speculative_algorithm": "EAGLE", "max_running_requests": 8}
EPLB = {"enable_eplb": True, "ep_num_redundant_experts": 2, "eplb_rebalance_num_iterations": 50}
JOBS = {
    "mtp": (FP8, SHARING | MTP | {"tp_size": 4, "attn_dp_size": 2, "ep_size": 4}),
    "eplb": (FP8, SHARING | EPLB | {"tp_size": 2, "ep_size": 2, "expert_distribution_recorder_buffer_size": 50}),
    "hicache": (FP8, SHARING | {"enable_hierarchical_cache": True, "hicache_ratio": 2}),
    "cpu": (qrefit.Recipe(moe="mxfp4", activations=False), {"device": "cpu"}),
}
TOKENS = 4  # Few, since each pass takes a large part of a second when ranks share a GPU.
PROMPTS = 16  # So that caches keep taking new entries.


def checkpoint(seed, folder):
    """Returns the model, a random draft, and the stored one, which guesses as the model's first layer would."""
    own, random = tiny_drafts.qwen_mtp(seed, folder)
    own["model.norm.weight"] += 1
    eye = torch.eye(tiny_drafts.HIDDEN).bfloat16() * own["model.embed_tokens.weight"].std()
    good = {name: own.get(name.replace("mtp.", "model."), tensor).clone() for name, tensor in random.items()}
    good |= {"mtp.fc.weight": torch.cat([eye, 0 * eye], 1), "mtp.pre_fc_norm_embedding.weight": torch.ones_like(eye[0])}
    save_file(own | good, folder / "model.safetensors", {"format": "pt"})
    return own, random, good


@contextlib.contextmanager
def started(folder, recipe, flags):
    flags = launch_args(folder, recipe, **flags)
    flags["custom_weight_loader"] = flags["custom_weight_loader"][0]
    with servers.running(servers.stock_serve(flags.pop("model_path")), folder, fresh=True, **flags) as server:
        yield server


def acceptance(server):
    """Tokens for each pass of the model, over greedy requests that run one at a time."""
    prompts = ([3 + (7 * number + place) % 250 for place in range(8)] for number in range(2))
    infos = [server.generate(24, input_ids=each, routed_dp_rank=0).json()["meta_info"] for each in prompts]
    return sum(info["completion_tokens"] for info in infos) / sum(info["spec_verify_ct"] for info in infos)


class Answers:
    """Requests without end. They are judged afterwards, so that the load stays on the engine."""

    def __init__(self, server):
        self._server, self.over, self._found = server, threading.Event(), Counter()
        self._asked, self._versions = itertools.count(), queue.SimpleQueue()
        self._committed = 0

    def ask(self):
        prompt = (*servers.PROMPT, 3 + next(self._asked) % PROMPTS)
        oldest, reply = self._committed, self._server.generate(TOKENS, input_ids=prompt)
        assert reply.ok, reply.text
        info = reply.json()["meta_info"]
        assert int(info["weight_version"]) >= oldest
        values, tokens, _ = zip(*info["output_token_logprobs"], strict=True)
        self._found[int(info["weight_version"]) % 2, values, (*prompt, *tokens)] += 1
        return int(info["weight_version"])

    def run(self):
        while not self.over.is_set():
            self._versions.put(self.ask())

    def await_version(self, version):
        self._committed = version
        while (found := self._versions.get(timeout=300)) != version:
            assert found < version

    def judge(self, references):
        """Their number, and the largest distance of a token from its version's. Any other version's is far larger."""
        largest = 0.0
        for which, values, tokens in self._found:
            scores = (each.logprobs([list(tokens)])[0][-TOKENS:].float() for each in references)
            gaps = [(each - torch.tensor(values)).abs() for each in scores]
            assert gaps[which].max() < gaps[1 - which].mean() / 2, (which, gaps)
            largest = max(largest, float(gaps[which].max()))
        return self._found.total(), largest


def run(name, root, syncs):
    recipe, flags = JOBS[name]
    folders = [root / name / each for each in "ab"]
    versions = [checkpoint(seed, folder) for seed, folder in enumerate(folders)]
    weights, figures = [own | good for own, _, good in versions], {}
    with started(folders[0], recipe, flags) as server, qrefit.connect(server.wait().url, api_key=servers.KEY) as link:
        answers, usage = Answers(server), []
        if name == "mtp":
            figures["acceptance, cold"] = acceptance(server)
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(answers.run) for _ in range(4)]
            try:
                for version in range(1, syncs + 1):
                    link.sync(weights[version % 2])
                    answers.await_version(version)
                    usage.append(link._usage())
            finally:
                answers.over.set()
        for client in clients:
            client.result()
        for kind, limit in {"reserved_bytes": 8 << 20, "rss_bytes": 64 << 20}.items():
            pairs = zip(usage[syncs // 5], usage[-1], strict=True)
            figures[f"growth of {kind}"] = growth = max(late[kind] - early[kind] for early, late in pairs)
            assert growth < limit, (kind, growth)
        assert link.verify(weights[syncs % 2]) == []
        if name == "eplb":
            figures["rebalances"] = server.log.read_text().count("rebalance end")
            assert figures["rebalances"] > 2, figures
        with server.fault(f"rank-{flags.get('tp_size', 1) - 1}"), contextlib.suppress(qrefit.SyncError):
            link.sync(weights[1 - syncs % 2])
        assert answers.ask() == syncs and link.verify(weights[syncs % 2]) == []
        if name == "mtp":
            own, random, good = versions[0]
            for label, draft in (("random draft", random), ("kept", {}), ("refitted", good)):
                link.sync(own | draft)
                figures[f"acceptance, {label}"] = acceptance(server)
            cold, stale, kept, refitted = (value for key, value in figures.items() if key.startswith("acceptance"))
            assert stale == kept < refitted == cold, figures
        references = [qrefit.EmbeddedEngine(folder, link.recipe, device="cpu") for folder in folders]
    figures["answers"], figures["largest distance"] = answers.judge(references)
    print(name, figures, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--syncs", type=int, default=50)
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints and the servers' logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.jobs:
            run(name, options.keep or Path(scratch), options.syncs)


if __name__ == "__main__":
    main()
