"""With EPLB a sync writes each expert to the slots that hold it now. The CPU has no kernel for generating so."""

import json
import os

import pytest
import torch

import qrefit
from qrefit._transaction.rank import _describe
from qrefit._weights import Checkpoint
from qrefit.engines.sglang._target import is_since
from tests.sglang import servers
from tests.sglang.test_topologies import launched

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each rank is bound to a core of its own")

EPLB = {"tp_size": 2, "ep_size": 2, "enable_eplb": True, "ep_num_redundant_experts": 2}
EPLB |= {"eplb_rebalance_num_iterations": 1, "expert_distribution_recorder_buffer_size": 1}


def _slots(link, weights):
    """For each layer and rank, the experts whose weights its three slots hold. It fails if they hold anything else."""
    census, found = link._census(), []
    for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        down = torch.stack([weights[f"{layer}.{expert}.down_proj.weight"] for expert in range(4)])
        choices = torch.cartesian_prod(*[torch.arange(4)] * 3)
        known = {_describe(down[choice])[1]: choice.tolist() for choice in choices}
        found.append([known[rank[f"{layer}.w2_weight"][1]] for rank in census])
    return found


@pytest.mark.skipif(not is_since(None, "0.5.23"), reason="earlier releases need a dispatcher, which needs GPUs")
def test_syncs_follow_the_experts(checkpoints, tmp_path):
    folders = checkpoints("qwen3_moe")
    a, b = (dict(Checkpoint(folder).items()) for folder in folders)
    loads = tmp_path / "expert-loads"

    def rebalance(link, counts):
        loads.write_text(json.dumps(counts))
        link._census()
        loads.unlink()

    def while_sending(link, weights):
        for number, pair in enumerate(weights.items()):
            yield pair
            if number == len(weights) - 2:
                rebalance(link, [[1, 1, 900, 1]] * 2)

    with launched(folders[0], tmp_path, EPLB, qrefit.Recipe()) as server:
        with qrefit.connect(server.url, api_key=servers.KEY) as link:  # Between the rehearsal and the first sync.
            rebalance(link, [[1, 1, 900, 1]] * 2)
            link.sync(a)
            assert sum(slots.count(2) for slots in _slots(link, a)[0]) == 3 and link.verify(a) == []
        for options, busy in (({}, 3), ({"delta": True}, 1)):
            with qrefit.connect(server.url, api_key=servers.KEY, bucket_bytes=300_000, **options) as link:
                link.sync(a)
                before = _slots(link, a)
                rebalance(
                    link, [[900 if expert == (busy + layer) % 4 else 1 for expert in range(4)] for layer in (0, 1)]
                )
                moved = _slots(link, a)
                assert moved != before and sum(slots.count(busy) for slots in moved[0]) == 3
                with server.fault("rank-1"), pytest.raises(qrefit.SyncError, match=r"injected.*still serves"):
                    link.sync(b)
                assert _slots(link, a) == moved
                for weights in (b, a):
                    link.sync(weights)
                    assert _slots(link, weights) == moved and link.verify(weights) == []
        with qrefit.connect(server.url, api_key=servers.KEY, bucket_bytes=300_000) as link:
            link.sync(while_sending(link, b))
            assert _slots(link, b) == moved
            rebalance(link, [[1, 1, 900, 1]] * 2)
            assert _slots(link, b) != moved
