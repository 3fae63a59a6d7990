"""Samples from an SGLang server or router."""

import http.client
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from qrefit._errors import QrefitError
from qrefit.integrations.trl._sampling import Completion, Sampling, other_version

_CONNECT_SECONDS = 10
_REPLY_SECONDS = 3600


@dataclass(frozen=True)
class Server:
    """A server's address and key. It holds no connection, so it can go to another process."""

    url: str
    api_key: str | None = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def sample(self, prompts: Sequence[list[int]], sampling: Sampling, version: int) -> list[Completion]:
        replies = self._call("/generate", self.request(sampling) | {"input_ids": list(prompts)})
        completions = [self.completion(reply, sampling) for reply in replies]
        for reply in replies:
            if (found := reply["meta_info"].get("weight_version")) != str(version):
                raise QrefitError(other_version(self.url, found, version))
        return completions

    def context_length(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        length = self._call("/v1/models")["data"][0].get("max_model_len")
        if not length:
            raise QrefitError(f"{self.url} does not tell its context length. Set `token_budget` to at least that.")
        return length

    def request(self, sampling: Sampling, likeliest: int = 0) -> dict[str, Any]:
        """The body for `/generate`, but for its prompts. `likeliest` is how many tokens to score at each position."""
        settings = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "stop_token_ids": list(sampling.stop_tokens),
            # A server fills in what is left out from its --preferred-sampling-params.
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "min_new_tokens": 0,
            "ignore_eos": False,
            "n": 1,
        }
        body: dict[str, Any] = {"sampling_params": settings, "return_logprob": True}
        if sampling.supports:
            body |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support" if likeliest else "selected"}
        elif likeliest:
            body["top_logprobs_num"] = likeliest
        return body

    def completion(self, reply: dict[str, Any], sampling: Sampling, likeliest: int = 0) -> Completion:
        """Reads the reply to one prompt of `request`."""
        info = reply["meta_info"]
        if info["finish_reason"]["type"] == "abort":
            raise QrefitError(f"{self.url} aborted a rollout: {info['finish_reason'].get('message')} See its log.")
        tokens = [token for _, token, *_ in info["output_token_logprobs"]]
        if sampling.supports:
            return self._within_supports(tokens, info, likeliest)
        logprobs = [logprob for logprob, *_ in info["output_token_logprobs"]]
        if not likeliest:
            return Completion(tokens, logprobs)
        rows = [[(token, logprob) for logprob, token, *_ in row] for row in info["output_top_logprobs"]]
        return Completion(tokens, logprobs, likeliest=rows)

    def _within_supports(self, tokens: list[int], info: dict[str, Any], likeliest: int) -> Completion:
        """SGLang's usual log-probabilities are from before truncation, so these come with the supports instead."""
        supports, logprobs = info.get("output_token_sampling_mask"), info.get("output_token_sampling_logprobs")
        if not supports or not logprobs or isinstance(logprobs[0], list) != bool(likeliest):
            raise QrefitError(
                f"{self.url} does not say which tokens `top_k` left to draw from, and importance sampling needs that. "
                "Use SGLang 1.0.1 or later, or leave `top_k`, `top_p` and `min_p` out."
            )
        if not likeliest:
            return Completion(tokens, logprobs, supports)
        rows = [dict(zip(support, row, strict=True)) for support, row in zip(supports, logprobs, strict=True)]
        drawn = [row[token] for token, row in zip(tokens, rows, strict=True)]
        best = [sorted(row.items(), key=lambda item: -item[1])[:likeliest] for row in rows]
        return Completion(tokens, drawn, supports, best)

    def refusal(self, route: str, status: int, body: str) -> QrefitError:
        if status in (401, 403):
            return QrefitError(
                f"{self.url} refused the key for {route}. Give the server one key for both of its key flags, and put "
                "it in `link_options` as `api_key`."
            )
        if status in (404, 405):
            return QrefitError(f"{self.url} has no {route}. TRL's rollouts need an SGLang server, or its router.")
        return QrefitError(f"{self.url} answered {route} with status {status}: {body[:500]}")

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        parts = urlsplit(self.url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = self.headers | {"Content-Type": "application/json"}
        try:
            with closing(kind(str(parts.hostname), parts.port, timeout=_CONNECT_SECONDS)) as connection:
                connection.connect()
                connection.sock.settimeout(_REPLY_SECONDS)
                connection.request(method, parts.path + route, content, headers)
                response = connection.getresponse()
                reply = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise QrefitError(
                f"{self.url} did not answer {route} ({error!r}). Every training process must reach it at that URL. If "
                "they do, see its log."
            ) from error
        if response.status != 200:
            raise self.refusal(route, response.status, reply.decode(errors="replace"))
        return json.loads(reply)
