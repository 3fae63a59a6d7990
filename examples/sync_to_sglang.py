"""Trains a model for a few steps, and refits a running SGLang server after each.

    qrefit serve HuggingFaceTB/SmolLM2-135M-Instruct --port 30000
    python examples/sync_to_sglang.py http://127.0.0.1:30000

The server has the recipe. Start it with, say, `--linear mxfp8`, and this script stays as it is.
"""

import sys

import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrefit

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is"
url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:30000"


def answer() -> str:
    request = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 2}}
    return requests.post(f"{url}/generate", json=request, timeout=60).json()["text"]


device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
batch = AutoTokenizer.from_pretrained(MODEL)(f"{PROMPT} Lyon.", return_tensors="pt").to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

print(f"before: {answer()!r}")
with qrefit.connect(url) as link:
    # This raises unless the server computes this model, before any step is spent on its rollouts.
    print(f"k3 against the server: {link.check(model).k3:.2g}")
    for _ in range(3):
        model(**batch, labels=batch.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = link.sync(model)
        print(f"version {report.version}: {answer()!r}, {report.bytes_sent / 1e6:.0f} MB in {report.seconds:.2f} s")
