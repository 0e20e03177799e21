"""Runs a sampler's known settings on the trainer's logits, and measures what each one changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..monitor.records import Cause
from .rounding import EXACT_FLOOR
from .sampler_fit import Observations, SamplerModel

SMALLEST_EFFECT = EXACT_FLOOR / 4
TEMPERATURE, TRUNCATION, PENALTY = "ratio.temperature", "ratio.truncated_sampling", "ratio.logits_processor"


@dataclass(frozen=True)
class Processor:
    """One logits processor of the sampler."""

    code: str  # empty for one that is not worth a finding
    setting: str  # such as "top_p=0.8"
    source: str  # where that was set
    apply: Callable[[Tensor, Tensor], Tensor] | None  # None for one that removes tokens which only the sampler knows


def distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().nanmean().nan_to_num())


def temperature_of(chain: Sequence[Processor]) -> float:
    return next((float(each.setting.partition("=")[2]) for each in chain if each.code == TEMPERATURE), 1.0)


def causes_in(chain: Sequence[Processor], temperature: float, effect: float) -> list[Cause]:
    """One for each code, from the settings alone. They share `effect` equally. `temperature` is the trainer's."""
    details: dict[str, dict[str, Any]] = {}
    for each in chain:
        if each.code and (each.code != TEMPERATURE or temperature_of(chain) != temperature):
            details.setdefault(each.code, {"settings": {}})["settings"][each.setting] = each.source
            details[each.code] |= {"only_removes": True} if each.apply is None else {}
    if TEMPERATURE in details:
        details[TEMPERATURE] |= {"sampled_at": temperature_of(chain), "scored_at": temperature}
    return [Cause(code, effect / len(details), mine) for code, mine in details.items()]


def replay(
    data: Observations, contexts: Sequence[Tensor], chains: Sequence[Sequence[Processor]], temperature: float
) -> tuple[Observations, list[Cause]]:
    """`data` with the logits that, at the trainer's `temperature`, give what each token's chain gives."""
    changes: dict[tuple[str, str, str], Tensor] = {}
    processed = torch.empty_like(data.logits)
    for index, (chain, token) in enumerate(zip(chains, data.tokens.tolist(), strict=True)):
        scores = data.logits[index : index + 1]
        before = scores.log_softmax(dim=1)[0, token]
        for processor in chain:
            if processor.apply is None:
                continue
            after = processor.apply(contexts[index][None], scores.clone())
            if after[0, token] < -1e8:  # Rounding or dropout moved the sampled token just past a cut-off.
                after[0, token] = scores[0, token]
            scores, logp = after, after.log_softmax(dim=1)[0, token]
            key = (processor.code, processor.setting, processor.source)
            changes.setdefault(key, data.logps.new_zeros(len(chains)))[index] = logp - before
            before = logp
        processed[index] = (scores[0] * temperature).clamp(min=-1e4)

    causes = []
    for code in dict.fromkeys(key[0] for key in changes if key[0]):
        mine = {key: change for key, change in changes.items() if key[0] == code}
        change = torch.stack(list(mine.values())).sum(dim=0)
        active = [key for key in mine if mine[key].abs().mean() > SMALLEST_EFFECT]
        details: dict[str, Any] = {"settings": {setting: source for _, setting, source in active or mine}}
        effect = float(change.abs().mean())
        if code == TRUNCATION:
            details["kept_mass"] = float((-change).exp().mean())
        elif code == TEMPERATURE:
            sampled = temperature_of(chains[0])
            effect = distance(data.predict(SamplerModel(sampled)), data.predict(SamplerModel(temperature)))
            details |= {"sampled_at": sampled, "scored_at": temperature}
        if effect > SMALLEST_EFFECT:
            causes.append(Cause(code, effect, details))
    return replace(data, logits=processed), causes


PROCESSED, RAW = "processed_logprobs", "raw_logprobs"


@dataclass(frozen=True)
class Request:
    chains: Sequence[Sequence[Processor]]  # for each token
    logprobs_mode: str | None  # vLLM's name for what the engine reports, where that is known
    was_sent: bool  # Rollout code of the user's own may send other settings.


@dataclass(frozen=True)
class Explained:
    data: Observations  # At the trainer's temperature, these logits give what the engine should report.
    causes: list[Cause]
    temperature: float  # the one that is thereby taken into account
    is_exact: bool = True  # False where tokens were removed that only the engine knows, so that nothing can be fitted


def explain_request(
    data: Observations, contexts: Sequence[Tensor], request: Request, temperature: float, floor: float
) -> Explained:
    """Settings that the log-probs contradict explain nothing. `temperature` is the trainer's."""
    plain, chain, mode = SamplerModel(temperature), request.chains[0], request.logprobs_mode
    # What a cut keeps depends on the tokens that were removed before it.
    unknown = [each for each in chain if each.apply is None]
    unknown += [each for each in chain if unknown and each.code == TRUNCATION]
    known = [[each for each in own if not (unknown and each.code == TRUNCATION)] for own in request.chains]
    processed, causes = replay(data, contexts, known, temperature)
    raw = replace(data, logits=data.logits * temperature)
    before, raw_error = data.error(plain), raw.error(plain)
    if mode is None:
        mode = RAW if raw_error <= floor and raw_error < processed.error(plain) / 2 and not unknown else PROCESSED

    found = Explained(processed, causes, temperature_of(chain))
    if mode.startswith("raw"):
        shown = max(distance(raw.predict(plain), data.predict(plain)), SMALLEST_EFFECT)
        hidden = [cause for cause in causes if cause.code != TEMPERATURE] + causes_in(unknown, temperature, floor)
        found = Explained(raw, _merged(_raw_temperature(chain, temperature, shown) + hidden), 1.0)
    if mode.endswith("logits"):
        logps = data.logps - (found.data.logits / temperature).logsumexp(dim=1)
        found = replace(found, data=replace(found.data, logps=logps))
        found = replace(found, causes=[Cause(PENALTY, distance(logps, data.logps), {"settings": {}})])
    if mode != PROCESSED:
        found = replace(found, causes=_reported_as(mode, found.causes))
    if unknown and not mode.startswith("raw"):
        # Removing tokens can only raise the log-probs of the rest, so only what lies below is unexplained.
        lowest = found.data.logps.minimum(processed.predict(plain))
        raised = causes_in(unknown, temperature, distance(found.data.logps, lowest))
        found = Explained(replace(processed, logps=lowest), _merged(found.causes + raised), found.temperature, False)

    after = found.data.error(plain)
    if request.was_sent:  # An effect that is lost in the rounding is there all the same.
        is_confirmed = after <= 1.25 * before + SMALLEST_EFFECT
    else:
        is_confirmed = after <= floor and after < before * (0.9 if found.is_exact else 0.2)
    return found if is_confirmed else Explained(data, [], temperature)


def named_by_settings(chain: Sequence[Processor], mode: str | None, temperature: float, gap: float) -> list[Cause]:
    """For where no experiment can run."""
    causes = causes_in(chain, temperature, gap)
    if mode is None or mode == PROCESSED:
        return causes
    if mode.endswith("logits"):
        return _reported_as(mode, [Cause(PENALTY, gap, {"settings": {}})])
    others = [cause for cause in causes if cause.code != TEMPERATURE]
    return _reported_as(mode, _raw_temperature(chain, temperature, gap) + others)


def with_fitted(found: Explained, fitted: list[Cause], temperature: float) -> list[Cause]:
    """The causes, and those that were fitted on top of `found.data`."""

    def rescaled(cause: Cause) -> Cause:
        if cause.code != TEMPERATURE:
            return cause
        sampled = round(cause.details["sampled_at"] * found.temperature / temperature, 3)
        details = {"settings": {f"temperature={sampled}": "the sampler"}, "sampled_at": sampled}
        return replace(cause, details=cause.details | details)

    return _merged(found.causes + list(map(rescaled, fitted)))


def _raw_temperature(chain: Sequence[Processor], temperature: float, effect: float) -> list[Cause]:
    sampled = temperature_of(chain)
    settings = {each.setting: each.source for each in chain if each.code == TEMPERATURE}
    details = {"settings": settings, "sampled_at": sampled, "scored_at": temperature}
    return [] if sampled == temperature == 1 else [Cause(TEMPERATURE, effect, details)]


def _reported_as(mode: str, causes: list[Cause]) -> list[Cause]:
    return [replace(cause, details=cause.details | {"logprobs_mode": mode}) for cause in causes]


def _merged(causes: list[Cause]) -> list[Cause]:
    by_code: dict[str, Cause] = {}
    for cause in causes:
        if (earlier := by_code.get(cause.code)) is not None:
            settings = earlier.details["settings"] | cause.details["settings"]
            details = earlier.details | cause.details | {"settings": settings}
            cause = Cause(cause.code, earlier.effect + cause.effect, details)
        by_code[cause.code] = cause
    return list(by_code.values())
