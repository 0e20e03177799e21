"""The sampler's side of the ratio: the log-probs that `generate` draws from, and its and vLLM's logits processors."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from trl import GRPOConfig

from ..ratio.processors import PENALTY, PROCESSED, TEMPERATURE, TRUNCATION, Processor
from .compat import patched
from .distributed import Contain, Ranks

_TRUNCATIONS = {
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "TopHLogitsWarper": "top_h",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
}
_SETTING_OF_PROCESSOR = _TRUNCATIONS | {
    "TemperatureLogitsWarper": "temperature",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
}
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


class Recorder:
    """The last logits processor. A token is known only at the next call, so it holds the scores until then.

    `generate` holds those scores for as long, so the extra memory is one float for each token. It also reads each
    processor's signature for every token, which is slow for anything but a class's own `__call__`.
    """

    def __init__(self, contain: Contain) -> None:
        self._contain, self.usable = contain, False
        self._scores: Tensor | None = None
        self._logps, self._count = torch.zeros(0, 0), 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._contain(lambda: self._record(input_ids[:, -1:]))
        self._scores = scores
        return scores

    def logps(self, completion_ids: list[list[int]]) -> list[list[float]]:
        if not self.usable or self._scores is None or len(self._scores) != len(completion_ids):
            return [[math.nan] * len(ids) for ids in completion_ids]
        self._record(torch.tensor([ids[-1:] for ids in completion_ids], device=self._scores.device))
        rows = self._logps[:, : self._count].tolist()
        return [row[: len(ids)] for row, ids in zip(rows, completion_ids, strict=True)]

    def _record(self, tokens: Tensor) -> None:
        scores = self._scores
        if not self.usable or scores is None:
            return
        # One buffer, as a small tensor for each token would pin the freed logits around it on a CPU's heap.
        if self._count == self._logps.size(1):
            self._logps = pad(self._logps, (0, self._count)) if self._count else scores.new_zeros(len(scores), 64)
        torch.gather(scores.log_softmax(dim=1), 1, tokens, out=self._logps.narrow(1, self._count, 1))
        self._count += 1


class SamplerCapture:
    """A processor passed to `generate` runs before temperature and top-p, so this extends the finished list."""

    def __init__(self, model: Any, args: GRPOConfig) -> None:
        self._model = model.get_base_model() if is_peft_model(model) else model
        self._args = args
        self._request: dict[str, Any] = {}

    @property
    def can_attach(self) -> bool:
        return hasattr(self._model, "_get_logits_processor")

    @contextmanager
    def recording(self, contain: Contain) -> Iterator[Recorder]:
        recorder, build = Recorder(contain), self._model._get_logits_processor

        def build_with_recorder(generation_config: Any, **request: Any) -> Any:
            processors = build(generation_config, **request)
            # Without the batch's tensors, which would stay on the device.
            self._request = request | {"generation_config": generation_config, "model_kwargs": {}}
            self._request["encoder_input_ids"] = None
            # Beams and drafts score tokens that are not kept, and greedy decoding has no distribution to compare.
            recorder.usable = contain(generation_config.get_generation_mode) == "sample"
            return type(processors)([*processors, recorder])

        with patched(self._model, _get_logits_processor=build_with_recorder):
            yield recorder

    def processors_after(self, context: Tensor) -> list[Processor]:
        """The sampler's processors, built again for one unpadded row whose turn starts after `context`."""
        config = copy.copy(self._request["generation_config"])
        moved = len(context) - self._request["input_ids_seq_length"]
        config.max_length += moved
        if config.min_new_tokens:
            config.min_length = 0
        request = {
            "generation_config": config,
            "input_ids_seq_length": len(context),
            "encoder_input_ids": context[None],
        }
        chain = [self._named(apply, config) for apply in self._model._get_logits_processor(**self._request | request)]
        if moved < 0 and _penalties_count_padding():
            chain = [_after_padding(each, -moved, config.pad_token_id) for each in chain]
        if not any(processor.code == "ratio.temperature" for processor in chain):
            source = self._source("temperature", 1.0)
            chain.append(Processor("ratio.temperature", "temperature=1.0", source, lambda _, scores: scores))
        return chain

    def _named(self, apply: Any, config: Any) -> Processor:
        kind = type(apply).__name__
        name = _SETTING_OF_PROCESSOR.get(kind)
        code = "ratio.truncated_sampling" if kind in _TRUNCATIONS else "ratio.logits_processor"
        code = "ratio.temperature" if name == "temperature" else code
        if name is None:
            return Processor(code, kind, "the call of generate", apply)
        temperature = apply.temperature if name == "temperature" else 1.0
        if name == "suppress_tokens" and self._source(name, config.suppress_tokens) == "trainer.generation_config":
            code = ""  # TRL bans image tokens itself, and there is nothing for the user to change.
        if any(apply is custom for custom in self._request.get("logits_processor") or ()):
            return Processor(code, f"{name}={getattr(apply, name, 'on')}", "the call of generate", apply, temperature)
        value = getattr(config, name)
        return Processor(code, f"{name}={value!s:.60}", self._source(name, value), apply, temperature)

    def _source(self, name: str, value: Any) -> str:
        if name in (self._args.generation_kwargs or {}):
            return "generation_kwargs"
        if getattr(self._args, name, None) == value:
            return "the training arguments"
        if getattr(self._model.generation_config, name, None) == value:
            return "the model's generation_config"
        return "trainer.generation_config"


@functools.cache
def _penalties_count_padding() -> bool:
    """Older releases of transformers cannot tell their penalties on repeats where each row's padding ends."""
    try:
        RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=torch.zeros(1, dtype=torch.long))
    except ValueError:
        return True
    return False


def _after_padding(processor: Processor, count: int, pad_id: int) -> Processor:
    penalty = processor.apply
    if not isinstance(penalty, RepetitionPenaltyLogitsProcessor | NoRepeatNGramLogitsProcessor):
        return processor
    return replace(processor, apply=lambda ids, scores: penalty(pad(ids, (count, 0), value=pad_id), scores))


class VllmSettings:
    """What TRL asks of vLLM, as logits processors in the order in which vLLM applies them."""

    def __init__(self, args: GRPOConfig, backend: Any, stop_ids: list[int], is_vlm: bool, ranks: Ranks) -> None:
        """`backend` is the trainer's `vllm_generation`."""
        self._args, self._backend, self._stop_ids, self._is_vlm, self._ranks = args, backend, stop_ids, is_vlm, ranks

    @cached_property
    def logprobs_mode(self) -> str | None:
        """What the engine reports. The first read is a collective, as only the main process talks to a server."""
        if self._args.vllm_mode != "server":
            return PROCESSED
        return self._ranks.objects(self._ask_the_server() if self._ranks.index == 0 else None)[0]

    @property
    def is_greedy(self) -> bool:
        return bool(self._settings()["temperature"][0] < _GREEDY)

    def processors_after(self, context: Tensor) -> list[Processor]:
        """For one unpadded row whose turn starts after `context`."""
        settings, start = self._settings(), len(context)
        given = {name: value for name, (value, _) in settings.items() if value}
        stops = [*self._stop_ids, *given.get("stop_token_ids", ())]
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
        has_candidates = getattr(self._backend, "return_sampling_mask", False)
        chain = []
        for code, name, build in steps:
            removes = code == TRUNCATION or name in (*_GRAMMARS, "allowed_token_ids", "min_tokens")
            if name in given and given[name] != neutral.get(name) and not (removes and has_candidates):
                value, source = settings[name]
                # TRL bans image tokens itself, and there is nothing for the user to change.
                is_trls = name == "logit_bias" and source != "generation_kwargs" and self._is_vlm
                temperature = value if code == TEMPERATURE else 1.0
                setting = f"{name}={value!r:.60}"
                chain.append(Processor("" if is_trls else code, setting, source, build(value), temperature))
        return chain

    def _settings(self) -> dict[str, tuple[Any, str]]:
        """Each value, and where it was set. A callback may have changed those that TRL's backend holds."""
        args, backend = self._args, self._backend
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
        # A sweep gives NumPy's numbers, and transformers' processors take only Python's.
        return {name: (_plain(value), source) for name, (value, source) in settings.items()}

    def _ask_the_server(self) -> str | None:
        with suppress(Exception):  # Where it will not say, the log-probs tell.
            client = self._backend.vllm_client
            if hasattr(client, "get_server_info"):
                config = client.get_server_info()
            else:  # Older TRLs do not ask.
                config = client._get(f"{client.base_url}/server_info", params={"config_format": "json"})["vllm_config"]
            return str(config["model_config"]["logprobs_mode"])
        return None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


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
