"""What TRL asks of vLLM, as logits processors in the order in which vLLM applies them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...audit.processors import PENALTY, TEMPERATURE, TRUNCATION, Processor
from ...audit.requested import PROCESSED
from ..ranks import Ranks
from .tapped import TappedTrainer

Apply = Callable[[Tensor, Tensor], Tensor]

_ARGUMENTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "vllm_structured_outputs_regex")
# Only the engine knows which tokens these rule out.
_GRAMMARS = (
    "vllm_structured_outputs_regex",
    "structured_outputs",
    "response_format",
    "bad_words",
    "thinking_token_budget",
)
_GREEDY = 1e-5


class VllmSettings:
    def __init__(self, trainer: TappedTrainer, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    @cached_property
    def logprobs_mode(self) -> str | None:
        """What the engine reports. The first read is a collective, as only the main process talks to a server."""
        if self._trainer.args.vllm_mode != "server":
            return PROCESSED
        return self._ranks.objects(self._ask_the_server() if self._ranks.index == 0 else None)[0]

    @property
    def is_greedy(self) -> bool:
        return bool(self._settings()["temperature"][0] < _GREEDY)

    def processors_after(self, context: Tensor) -> list[Processor]:
        """For one unpadded row whose turn starts after `context`."""
        settings, start = self._settings(), len(context)
        given = {name: value for name, (value, _) in settings.items() if value}
        stops = [*self._trainer._stop_ids.tolist(), *given.get("stop_token_ids", ())]
        steps: list[tuple[str, str, Callable[[Any], Any]]] = [
            *((PENALTY, name, lambda _: None) for name in _GRAMMARS),
            (PENALTY, "allowed_token_ids", _allowing),
            (PENALTY, "min_tokens", lambda count: _banning(stops, until=start + count)),
            (PENALTY, "logit_bias", _biasing),
            (PENALTY, "repetition_penalty", lambda penalty: RepetitionPenaltyLogitsProcessor(float(penalty))),
            (PENALTY, "frequency_penalty", lambda penalty: _counting(penalty, start, most=torch.inf)),
            (PENALTY, "presence_penalty", lambda penalty: _counting(penalty, start, most=1)),
            (TEMPERATURE, "temperature", lambda temperature: lambda _, scores: scores / temperature),
            (TRUNCATION, "min_p", MinPLogitsWarper),
            (TRUNCATION, "top_k", TopKLogitsWarper),
            (TRUNCATION, "top_p", TopPLogitsWarper),
        ]
        neutral = {"repetition_penalty": 1, "top_p": 1, "top_k": -1}
        # Given each token's candidates, the trainer leaves out the same tokens as the engine.
        has_candidates = getattr(self._trainer.vllm_generation, "return_sampling_mask", False)
        chain = []
        for code, name, build in steps:
            removes = code == TRUNCATION or name in (*_GRAMMARS, "allowed_token_ids", "min_tokens")
            if name in given and given[name] != neutral.get(name) and not (removes and has_candidates):
                value, source = settings[name]
                # TRL bans image tokens itself, and there is nothing for the user to change.
                is_trls = name == "logit_bias" and source != "generation_kwargs" and self._trainer._is_vlm
                chain.append(Processor("" if is_trls else code, f"{name}={value!r:.60}", source, build(value)))
        return chain

    def _settings(self) -> dict[str, tuple[Any, str]]:
        """Each value, and where it was set. A callback may have changed those that TRL's backend holds."""
        args, backend = self._trainer.args, self._trainer.vllm_generation
        by_user: Any = args.generation_kwargs or {}
        settings = {}
        for name in _ARGUMENTS:
            value = getattr(backend, name.removeprefix("vllm_"), getattr(args, name))
            settings[name] = (
                value,
                "the training arguments" if value == getattr(args, name) else "trainer.vllm_generation",
            )
        for name, value in getattr(backend, "generation_kwargs", by_user).items():
            settings[name] = value, "generation_kwargs" if name in by_user else "trainer.vllm_generation"
        return settings

    def _ask_the_server(self) -> str | None:
        with suppress(Exception):  # Where it will not say, the log-probs tell.
            client = self._trainer.vllm_generation.vllm_client
            if hasattr(client, "get_server_info"):
                config = client.get_server_info()
            else:  # Older TRLs do not ask.
                config = client._get(f"{client.base_url}/server_info", params={"config_format": "json"})["vllm_config"]
            return str(config["model_config"]["logprobs_mode"])
        return None


def _allowing(allowed: list[int]) -> Apply:
    def apply(ids: Tensor, scores: Tensor) -> Tensor:
        index = ids.new_tensor([allowed])
        return torch.full_like(scores, -torch.inf).scatter(1, index, scores.gather(1, index))

    return apply


def _banning(banned: list[int], until: int) -> Apply:
    return lambda ids, scores: (
        scores.index_fill(1, ids.new_tensor(banned), -torch.inf) if ids.size(1) < until else scores
    )


def _biasing(biases: dict[int | str, float]) -> Apply:
    tokens, values = list(map(int, biases)), [min(max(bias, -100.0), 100.0) for bias in biases.values()]
    return lambda ids, scores: scores.index_add(1, ids.new_tensor(tokens), scores.new_tensor([values]))


def _counting(penalty: float, start: int, most: float) -> Apply:
    """Takes `penalty` off a token for each time, up to `most`, that this turn has written it."""

    def apply(ids: Tensor, scores: Tensor) -> Tensor:
        written = ids[:, start:]
        counts = torch.zeros_like(scores).scatter_add(1, written, scores.new_ones(written.shape))
        return scores - penalty * counts.clamp(max=most)

    return apply
