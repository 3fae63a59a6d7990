import json

import pytest
import torch

from tests.tiny_models import tiny_model


@pytest.fixture(scope="session")
def moe_folder(tmp_path_factory):
    """A random Qwen3-MoE whose large output layer makes its predictions sharp, and prompts of several lengths."""
    folder = tmp_path_factory.mktemp("moe")
    model = tiny_model("qwen3_moe")
    model.lm_head.weight.data *= 4
    model.save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 256, (3 + row % 4,), generator=generator).tolist() for row in range(16)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in prompts))
    return folder
