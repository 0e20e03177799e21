"""Runs a sampler's known settings on the trainer's logits, and measures what each one changes.

The settings of `generate` are known for sure. Those of an engine outside the trainer are only what it was asked for,
so they are tested against the log-probs that it gave back. `temperature` is always the trainer's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..monitor.records import Cause
from .rounding import EXACT_FLOOR
from .sampler_fit import Observations, SamplerModel

SMALLEST_EFFECT = EXACT_FLOOR / 4
TEMPERATURE = "ratio.temperature"
TRUNCATION = "ratio.truncated_sampling"
PENALTY = "ratio.logits_processor"
PROCESSED, RAW = "processed_logprobs", "raw_logprobs"  # two of vLLM's values of `logprobs_mode`


@dataclass(frozen=True)
class Processor:
    """One logits processor of the sampler."""

    code: str  # empty for one that is not worth a finding
    setting: str  # as a finding shows it, such as "top_p=0.8"
    source: str  # where that was set
    apply: Callable[[Tensor, Tensor], Tensor] | None  # None for one that removes tokens which only the sampler knows
    temperature: float = 1.0  # what it divides the logits by, where its code is TEMPERATURE


@dataclass(frozen=True)
class Request:
    """What an engine outside the trainer was asked to do."""

    chains: Sequence[Sequence[Processor]]  # for each token
    logprobs_mode: str | None  # vLLM's name for what the engine reports, where that is known
    was_sent: bool  # Rollout code of the user's own may send other settings.


@dataclass(frozen=True)
class Explained:
    """The part of a gap that a sampler's known settings account for."""

    data: Observations  # At the trainer's temperature, these logits give what the sampler should report.
    causes: list[Cause]
    temperature: float  # the one that is thereby taken into account
    is_exact: bool = True  # False where tokens were removed that only the engine knows, so that nothing can be fitted


def distance(first: Tensor, second: Tensor) -> float:
    """Return the mean absolute difference, leaving out NaN."""
    return float((first - second).abs().nanmean().nan_to_num())


def temperature_of(chain: Sequence[Processor]) -> float:
    return next((float(processor.temperature) for processor in chain if processor.code == TEMPERATURE), 1.0)


def run_processors(
    data: Observations, contexts: Sequence[Tensor], chains: Sequence[Sequence[Processor]], temperature: float
) -> tuple[Observations, list[Cause]]:
    """Run each token's chain of processors on its logits.

    Returns `data` with logits that, at `temperature`, give what the chains give, and a cause for each code whose
    processors moved the log-probs.
    """
    # By code, and then by setting and source: how far that processor moved each token's log-prob.
    changes: dict[str, dict[tuple[str, str], Tensor]] = {}
    processed = torch.empty_like(data.logits)
    for index, (chain, token) in enumerate(zip(chains, data.tokens.tolist(), strict=True)):
        scores = data.logits[index : index + 1]
        logp = scores.log_softmax(dim=1)[0, token]
        for processor in chain:
            if processor.apply is None:
                continue
            new_scores = processor.apply(contexts[index][None], scores.clone())
            if new_scores[0, token] < -1e8:  # Rounding or dropout moved the sampled token just past a cut-off.
                new_scores[0, token] = scores[0, token]
            new_logp = new_scores.log_softmax(dim=1)[0, token]
            by_setting = changes.setdefault(processor.code, {})
            change = by_setting.setdefault((processor.setting, processor.source), data.logps.new_zeros(len(chains)))
            change[index] = new_logp - logp
            scores, logp = new_scores, new_logp
        processed[index] = (scores[0] * temperature).clamp(min=-1e4)

    causes = []
    for code, by_setting in changes.items():
        change = torch.stack(list(by_setting.values())).sum(dim=0)
        active = [setting for setting, own in by_setting.items() if own.abs().mean() > SMALLEST_EFFECT]
        details: dict[str, Any] = {"settings": dict(active or by_setting.keys())}
        effect = float(change.abs().mean())
        if code == TRUNCATION:
            details["kept_mass"] = float((-change).exp().mean())
        elif code == TEMPERATURE:
            sampled_at = temperature_of(chains[0])
            effect = distance(data.predict(SamplerModel(sampled_at)), data.predict(SamplerModel(temperature)))
            details |= {"sampled_at": sampled_at, "scored_at": temperature}
        if code and effect > SMALLEST_EFFECT:
            causes.append(Cause(code, effect, details))
    return replace(data, logits=processed), causes


def explain_request(
    data: Observations, contexts: Sequence[Tensor], request: Request, temperature: float, floor: float
) -> Explained:
    """Return what the requested settings explain, which is nothing where the engine's log-probs contradict them."""
    plain = SamplerModel(temperature)
    chain = request.chains[0]
    chains = request.chains
    unknown = [processor for processor in chain if processor.apply is None]
    if unknown:  # What a cut keeps depends on the tokens that were removed before it, so it is unknown too.
        unknown += [processor for processor in chain if processor.code == TRUNCATION]
        chains = [[processor for processor in own if processor.code != TRUNCATION] for own in chains]
    processed, causes = run_processors(data, contexts, chains, temperature)
    raw = replace(data, logits=data.logits * temperature)

    mode = request.logprobs_mode
    if mode is None:
        raw_error = raw.error(plain)
        looks_raw = raw_error <= floor and raw_error < processed.error(plain) / 2 and not unknown
        mode = RAW if looks_raw else PROCESSED

    found = Explained(processed, causes, temperature_of(chain))
    if mode.startswith("raw"):
        # The settings do not show in what the engine reports, though it samples with them.
        effect = max(distance(raw.predict(plain), data.predict(plain)), SMALLEST_EFFECT)
        hidden = [cause for cause in causes if cause.code != TEMPERATURE] + _causes_in(unknown, temperature, floor)
        found = Explained(raw, _merged(_raw_temperature(chain, temperature, effect) + hidden), 1.0)
    if mode != PROCESSED:
        found = replace(found, causes=_reported_as(mode, found.causes))
    if unknown and not mode.startswith("raw"):
        # Removing tokens can only raise the log-probs of the rest, so only what lies below is unexplained.
        lowest = found.data.logps.minimum(processed.predict(plain))
        raised = _causes_in(unknown, temperature, distance(found.data.logps, lowest))
        causes = _merged(found.causes + raised)
        found = Explained(replace(processed, logps=lowest), causes, found.temperature, is_exact=False)

    before, after = data.error(plain), found.data.error(plain)
    if request.was_sent:  # An effect that is lost in the rounding is there all the same.
        is_confirmed = after <= 1.25 * before + SMALLEST_EFFECT
    else:
        is_confirmed = after <= floor and after < before * (0.9 if found.is_exact else 0.2)
    return found if is_confirmed else Explained(data, [], temperature)


def named_by_settings(chain: Sequence[Processor], mode: str | None, temperature: float, gap: float) -> list[Cause]:
    """Return the causes that the settings alone suggest, for where no experiment can run."""
    causes = _causes_in(chain, temperature, gap)
    if mode is None or mode == PROCESSED:
        return causes
    others = [cause for cause in causes if cause.code != TEMPERATURE]
    return _reported_as(mode, _raw_temperature(chain, temperature, gap) + others)


def with_fitted(found: Explained, fitted: list[Cause], temperature: float) -> list[Cause]:
    """Return the causes in `found`, together with those that were fitted on top of `found.data`."""
    causes = list(found.causes)
    for cause in fitted:
        if cause.code == TEMPERATURE:  # The logits that it was fitted on were already divided by one.
            sampled_at = round(cause.details["sampled_at"] * found.temperature / temperature, 3)
            details = {"settings": {f"temperature={sampled_at}": "the sampler"}, "sampled_at": sampled_at}
            cause = replace(cause, details=cause.details | details)
        causes.append(cause)
    return _merged(causes)


def _causes_in(chain: Sequence[Processor], temperature: float, effect: float) -> list[Cause]:
    """Return a cause for each code in the chain, with no measurement. They share `effect` equally."""
    sampled_at = temperature_of(chain)
    by_code: dict[str, dict[str, Any]] = {}
    for processor in chain:
        if not processor.code or (processor.code == TEMPERATURE and sampled_at == temperature):
            continue
        details = by_code.setdefault(processor.code, {"settings": {}})
        details["settings"][processor.setting] = processor.source
        if processor.code == TEMPERATURE:
            details |= {"sampled_at": sampled_at, "scored_at": temperature}
    return [Cause(code, effect / len(by_code), details) for code, details in by_code.items()]


def _raw_temperature(chain: Sequence[Processor], temperature: float, effect: float) -> list[Cause]:
    """Raw log-probs are at temperature 1, so any other temperature on either side is a cause."""
    sampled_at = temperature_of(chain)
    if sampled_at == temperature == 1:
        return []
    settings = {processor.setting: processor.source for processor in chain if processor.code == TEMPERATURE}
    return [Cause(TEMPERATURE, effect, {"settings": settings, "sampled_at": sampled_at, "scored_at": temperature})]


def _reported_as(mode: str, causes: list[Cause]) -> list[Cause]:
    return [replace(cause, details=cause.details | {"logprobs_mode": mode}) for cause in causes]


def _merged(causes: list[Cause]) -> list[Cause]:
    """Join the causes that share a code."""
    by_code: dict[str, Cause] = {}
    for cause in causes:
        if cause.code in by_code:
            earlier = by_code[cause.code]
            settings = earlier.details["settings"] | cause.details["settings"]
            details = earlier.details | cause.details | {"settings": settings}
            cause = Cause(cause.code, earlier.effect + cause.effect, details)
        by_code[cause.code] = cause
    return list(by_code.values())
