"""Names the causes of a gap by undoing each candidate on a few tokens. Tensors are (N,), one value for each token."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..monitor.records import Cause, GapDiagnosis
from .processors import (
    SMALLEST_EFFECT,
    Explained,
    Processor,
    Request,
    distance,
    explain_request,
    replay,
    temperature_of,
    with_fitted,
)
from .rounding import BF16_ROUNDING, EXACT_FLOOR, noise_floor
from .sampler_fit import Observations, SamplerModel, fit_sampler, fit_temperature

_EXACT_FIT = 1e-5
_CLEAR_PATTERN = 0.25
_SLIGHT_SCALE = 0.02
_CODE_OF_SETTING = {
    "temperature": "ratio.temperature",
    "repetition_penalty": "ratio.logits_processor",
    "banned": "ratio.logits_processor",
}
_CANDIDATES = {
    "ratio.dropout": "dropout",
    "ratio.padding": "padding",
    "ratio.temperature": "temperature",
    "ratio.truncated_sampling": "truncated sampling",
    "ratio.logits_processor": "penalties and bans",
    "ratio.token_shift": "a shift by one token",
    "ratio.stale_sampler": "a stale sampler",
}


@dataclass(frozen=True)
class Trials:
    """The same tokens, scored in several ways with the weights that sampled them."""

    data: Observations  # logits in eval mode, each row alone and unpadded
    temperature: float  # the trainer's
    in_loss: Tensor
    train_mode: tuple[Tensor, Tensor]  # scored twice
    eval_mode: Tensor  # padded, as in the loss
    left_padded: Tensor
    contexts: list[Tensor]
    rounding: float  # the relative precision of the forward pass
    processors: list[list[Processor]] | None = None  # for each token; None for a sampler outside the trainer
    request: Request | None = None  # what such a sampler was asked to do, where that is known
    neighbours: dict[int, Tensor] = field(default_factory=dict)  # the sampler's log-prob this many places on
    misread: dict[int, Tensor] = field(default_factory=dict)  # the token's log-prob under the logits this far on
    pads_in_prompts: bool = False  # rollout_func returned its prompts padded
    with_rounded_weights: list[Tensor] = field(default_factory=list)  # as `eval_mode`, for each 16-bit type
    drift: float | None = None  # how far the policy has moved since the sampler last agreed with it
    places: "Contexts | None" = None
    repeatable: bool = True  # whether the sampler gave equal tokens in equal contexts equal log-probs


@dataclass
class EarlierGaps:
    """What earlier steps showed."""

    baseline: float | None = None  # what remained of the gap when sampler and trainer first agreed
    model: dict[str, Any] | None = None  # the settings last confirmed for a black box

    @property
    def was_exact(self) -> bool:
        return self.baseline is not None and self.baseline < EXACT_FLOOR / 10


def diagnose_gap(trials: Trials, history: EarlierGaps) -> tuple[GapDiagnosis, EarlierGaps]:
    data, black_box = trials.data, trials.processors is None
    coldest = min(trials.temperature, temperature_of(trials.request.chains[0]) if trials.request else torch.inf)
    logit_size = float(data.logits.amax(dim=1).abs().mean()) / coldest
    own_floor = noise_floor(trials.rounding, logit_size)
    plain = data.predict(SamplerModel(trials.temperature))
    causes = []

    # What dropout did to the sampler cannot be undone afterwards, so that much of the gap stays, as noise.
    noise = 0.0
    if (twice := distance(*trials.train_mode)) > max(SMALLEST_EFFECT, own_floor / 4):
        noise = max(distance(scores, trials.eval_mode) for scores in trials.train_mode)
        causes.append(Cause("ratio.dropout", twice, {"scored_twice": twice}))
    if trials.processors:  # A colder sampler magnifies it.
        noise *= max(trials.temperature / temperature_of(trials.processors[0]), 1)
    floor = own_floor + 1.75 * noise
    # A sampler outside the trainer may round more coarsely than it, unless it has been seen not to.
    outer_floor = max(floor, noise_floor(BF16_ROUNDING, logit_size)) if black_box else floor
    tolerance = floor if history.was_exact else outer_floor

    known = Explained(data, [], trials.temperature)
    if trials.request is not None:
        known = explain_request(data, trials.contexts, trials.request, trials.temperature, outer_floor)
    elif trials.processors is not None:
        known = Explained(*replay(data, trials.contexts, trials.processors, trials.temperature), trials.temperature)
    data, model, found = known.data.summary(), None, known.causes
    predicted = data.predict(SamplerModel(trials.temperature))
    # A sampler that keeps its weights in 16 bits agrees exactly for as long as the trainer's fit into them.
    shifts = (scores - trials.eval_mode for scores in trials.with_rounded_weights)
    if any(distance(predicted + shift, data.logps) < distance(predicted, data.logps) / 4 for shift in shifts):
        tolerance = outer_floor
    may_fit = black_box and known.is_exact
    other_text = (
        trials.places and may_fit and not noise and find_other_context(predicted, data.logps, trials.places, tolerance)
    )
    if other_text:
        predicted, found = data.logps, [*found, other_text[0]]
    elif may_fit and distance(predicted, data.logps) > SMALLEST_EFFECT:
        data, shift = _undo_shift(trials, data, plain, tolerance)
        model = _explain_black_box(data, trials.temperature, history, tolerance, 1.75 * noise)
        fitted = _fitted_causes(data, model, trials.temperature)
        predicted, found = data.predict(model), shift + with_fitted(known, fitted, trials.temperature)
    causes += found

    padding = trials.eval_mode - plain
    effect, padded = distance(trials.eval_mode, plain), trials.left_padded
    if effect > own_floor and not other_text:
        only_padded_rows = distance(trials.eval_mode[~padded], plain[~padded]) < effect / 2
        gain = distance(predicted + padding, data.logps) - distance(predicted, data.logps)
        if only_padded_rows and padded.any() and (gain > effect / 4 or not black_box):
            causes.append(Cause("ratio.padding", effect, {"in_prompt_ids": trials.pads_in_prompts}))
        else:
            predicted = predicted + padding

    remaining = other_text[1] if other_text else distance(predicted, data.logps)
    if not noise:  # The experiments must reproduce the loss's own scores, or they have explained something else.
        remaining = max(remaining, distance(trials.in_loss, trials.eval_mode))
    # The drift is unknown only just after a restart.
    followed_updates = history.baseline is not None and (trials.drift is None or remaining < 4 * trials.drift)
    stale = (
        black_box and not other_text and remaining > tolerance and (trials.repeatable or noise > 0) and followed_updates
    )
    if stale:
        causes.append(Cause("ratio.stale_sampler", remaining, {"earlier": history.baseline, "drift": trials.drift}))
    elif remaining > outer_floor and not other_text:
        causes.append(Cause("ratio.unexplained", remaining))
    elif not causes:
        causes.append(Cause("ratio.precision", outer_floor, {"in_sampler": remaining > own_floor}))

    codes = {cause.code for cause in causes}
    ruled_out = [name for code, name in _CANDIDATES.items() if code not in codes]
    if black_box and not stale and (history.baseline is None or not known.is_exact):
        ruled_out.remove(_CANDIDATES["ratio.stale_sampler"])  # That takes a step on which the two agreed.
    baseline = remaining if history.baseline is None and remaining <= outer_floor else history.baseline
    diagnosis = GapDiagnosis(distance(trials.in_loss, trials.data.logps), remaining, outer_floor, causes, ruled_out)
    return diagnosis, EarlierGaps(baseline, vars(model) if model else None)


def _undo_shift(trials: Trials, data: Observations, plain: Tensor, floor: float) -> tuple[Observations, list[Cause]]:
    if data.is_rounding(SamplerModel(trials.temperature), floor):
        return data, []

    def error(candidate: Observations) -> float:
        known = candidate.take(candidate.logps.isfinite())
        return known.error(fit_temperature(known, trials.temperature)) if len(known.tokens) >= 4 else torch.inf

    options = {(offset, False): replace(data, logps=logps) for offset, logps in trials.neighbours.items()}
    options |= {(n, True): replace(data, logps=data.logps - logps + plain) for n, logps in trials.misread.items()}
    errors = {key: error(option) for key, option in options.items()}
    best = min(errors, key=lambda key: errors[key], default=None)
    if best is None or errors[best] > 0.4 * error(data):
        return data, []
    details = {"offset": best[0], "wrong_logits": best[1]}
    return options[best], [Cause("ratio.token_shift", distance(options[best].logps, data.logps), details)]


def _explain_black_box(
    data: Observations, temperature: float, history: EarlierGaps, tolerance: float, noise: float
) -> SamplerModel:
    data, plain = data.take(data.logps.isfinite()), SamplerModel(temperature)
    before = data.error(plain)
    if before <= max(noise, SMALLEST_EFFECT):
        return plain
    if not noise and data.is_rounding(plain, tolerance):
        return plain
    fitted = fit_sampler(data, temperature, tolerance)
    after = data.error(fitted)
    if (
        not noise
        and after <= 0.8 * before
        and data.is_rounding(fitted, tolerance)
        and data.pattern(plain) > _CLEAR_PATTERN
        and not _only_scales_slightly(fitted, temperature)
    ):
        return fitted  # A fault no larger than rounding, which its pattern gives away.
    closes = after <= tolerance and after <= (0.8 if noise else 0.5) * before
    if before < tolerance / 2 and after > _EXACT_FIT:  # On a few distinct tokens, some setting fits any rounding.
        return plain
    # A policy that has sharpened looks in part like a change of temperature. So once the sampler may be stale, only
    # a fit that closes the gap counts.
    if closes or (history.baseline is None and after <= 0.35 * before):
        return fitted
    if history.model is not None:
        return SamplerModel(**{**history.model, "banned": tuple(history.model["banned"])})
    return plain


def _only_scales_slightly(model: SamplerModel, temperature: float) -> bool:
    """Rounded weights err alike wherever a token recurs, which a temperature or a penalty this near to 1 imitates."""
    scale = max(abs(model.temperature / temperature - 1), abs(model.repetition_penalty - 1))
    return scale <= _SLIGHT_SCALE and replace(model, repetition_penalty=1.0) == SamplerModel(model.temperature)


def _fitted_causes(data: Observations, model: SamplerModel, temperature: float) -> list[Cause]:
    by_code: dict[str, list[str]] = {}
    for name, _ in model.simplifications(temperature):
        by_code.setdefault(_CODE_OF_SETTING.get(name, "ratio.truncated_sampling"), []).append(name)
    predicted, causes = data.predict(model), []
    for code, names in by_code.items():
        without = data.predict(replace(model, **{name: getattr(SamplerModel(temperature), name) for name in names}))
        details: dict[str, Any] = {"settings": {f"{name}={getattr(model, name)}": "the sampler" for name in names}}
        if code == "ratio.temperature":
            details |= {"sampled_at": model.temperature, "scored_at": temperature}
        elif code == "ratio.truncated_sampling":
            details["kept_mass"] = float((without - predicted).exp().mean())
        causes.append(Cause(code, distance(predicted, without), details))
    return causes


_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class Contexts:
    turns: Tensor  # counted from 1
    prompt_lengths: Tensor  # of the prompt that the trainer has
    # Where `rollout_func` returned another prompt than its row's:
    given_lengths: Tensor | None = None
    given_logps: Tensor | None = None  # scored after the row's own
    differs_from: int = 0  # the first place at which the two differ


def find_other_context(plain: Tensor, sampler: Tensor, contexts: Contexts, floor: float) -> tuple[Cause, float] | None:
    """The cause, and the gap that is left without it. `plain` are the trainer's log-probs."""
    gaps = (plain - sampler).abs()
    if (gap := float(gaps.mean())) <= floor:
        return None
    if contexts.given_logps is not None and contexts.given_lengths is not None:
        left = float((contexts.given_logps - sampler).abs().mean())
        if left < max(floor, gap / 5) and left < gap / 2:
            lengths = [int(each.max()) for each in (contexts.prompt_lengths, contexts.given_lengths)]
            details = {"where": "prompt", "from_token": contexts.differs_from, "prompt_lengths": lengths}
            return Cause("ratio.context", gap - left, details), left
    for name, values in (("turn", contexts.turns), ("length", contexts.prompt_lengths)):
        levels = values.unique().tolist()
        by_level = [float(gaps[values == level].mean()) for level in levels]
        for index in range(1, len(levels) if name == "turn" or len(levels) > 2 else 0):
            later = values >= levels[index]
            agreed, parted = max(by_level[:index]), float(gaps[later].mean())
            enough = min(int(later.sum()), int((~later).sum())) >= _FEWEST_TOKENS
            if enough and agreed <= min(floor, parted / 5) and min(by_level[index:]) > max(floor / 2, 5 * agreed):
                return Cause("ratio.context", gap - agreed, {"where": name, f"from_{name}": levels[index]}), agreed
    return None
