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
