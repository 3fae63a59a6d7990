"""Samples from an SGLang server."""

import base64
import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch

from qrefit._errors import QrefitError
from qrefit._mismatch.samples import Sample, Sampling

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600
# A server's defaults come from the checkpoint's generation settings, so each one is named.
_PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


def sample_server(url: str, api_key: str | None, sampling: Sampling, layers: int) -> list[Sample]:
    """`url` and `api_key` are ones that `connect` has accepted. `layers` is the model's number of decoder layers."""
    settings = _PLAIN | {"max_new_tokens": sampling.max_tokens, "stop_token_ids": list(sampling.stop_tokens)}
    request = {"sampling_params": settings, "return_logprob": True, "return_routed_experts": True}
    samples, versions = [], set()
    for prompts in sampling.batches():
        body = _generate(url, api_key, request | {"input_ids": list(prompts)})
        try:
            for prompt, reply in zip(prompts, json.loads(body), strict=True):
                samples.append(_sample(prompt, reply["meta_info"], layers))
                versions.add(reply["meta_info"].get("weight_version"))
        except (LookupError, TypeError, ValueError) as error:
            raise QrefitError(f"{url} gave a reply that cannot be used ({error!r}). See the server's log.") from error
    if len(versions) > 1:
        raise QrefitError(f"{url} was refitted while it was measured. Stop its trainer, or measure another server.")
    return samples


def _sample(prompt: list[int], reply: dict[str, Any], layers: int) -> Sample:
    if reply["finish_reason"]["type"] == "abort":
        raise ValueError(f"a request was aborted: {reply['finish_reason'].get('message')}")
    logprobs, tokens, *_ = zip(*reply["output_token_logprobs"], strict=True)
    experts = {}
    if encoded := reply.get("routed_experts"):
        # There is a row for every position but the last, and in it one for every layer, routed or not.
        rows = np.frombuffer(base64.b64decode(encoded), np.int32).reshape(len(prompt) + len(tokens) - 1, layers, -1)
        experts = dict(enumerate(torch.from_numpy(rows[len(prompt) - 1 :].astype(np.int16)).unbind(1)))
    return Sample(prompt, list(tokens), torch.tensor(logprobs), experts)


def _generate(url: str, api_key: str | None, request: dict[str, Any]) -> bytes:
    parts = urlsplit(url.strip())
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        with closing(kind(str(parts.hostname), parts.port, timeout=_CONNECT_SECONDS)) as connection:
            connection.connect()
            connection.sock.settimeout(_REPLY_SECONDS)
            connection.request("POST", parts.path.rstrip("/") + "/generate", json.dumps(request), headers)
            response = connection.getresponse()
            body = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise QrefitError(f"{url} did not answer a request to generate ({error!r}). See the server's log.") from error
    if response.status in (401, 403):
        raise QrefitError(f"{url} refused the key for generating. Give the server one key for both of its key flags.")
    if response.status != 200:
        reason = body[:300].decode(errors="replace")
        raise QrefitError(f"{url} refused to generate, with status {response.status}: {reason}")
    return body
