"""Names the causes of a gap by undoing each candidate on a few tokens. Tensors are (N,), one value for each token.

A black box is a sampler outside the trainer, such as vLLM or a `rollout_func`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..monitor.records import Cause, GapDiagnosis
from .processors import (
    PENALTY,
    SMALLEST_EFFECT,
    TEMPERATURE,
    TRUNCATION,
    Explained,
    Processor,
    Request,
    distance,
    explain_request,
    run_processors,
    temperature_of,
    with_fitted,
)
from .rounding import BF16_ROUNDING, EXACT_FLOOR, noise_floor
from .sampler_fit import Observations, SamplerModel, fit_sampler, fit_temperature

_EXACT_FIT = 1e-5
_CLEAR_PATTERN = 0.25
_SLIGHT_SCALE = 0.02
_FEWEST_TOKENS = 4
_DROPOUT_MARGIN = 1.75  # how much of a gap dropout may leave, as a multiple of the noise that was measured
_CODE_OF_SETTING = {"temperature": TEMPERATURE, "repetition_penalty": PENALTY, "banned": PENALTY}
_CANDIDATES = {
    "ratio.dropout": "dropout",
    "ratio.padding": "padding",
    TEMPERATURE: "temperature",
    TRUNCATION: "truncated sampling",
    PENALTY: "penalties and bans",
    "ratio.token_shift": "a shift by one token",
    "ratio.stale_sampler": "a stale sampler",
}


@dataclass(frozen=True)
class Places:
    """Where each token stands, which shows whether the sampler and the trainer read the same text before it."""

    turns: Tensor  # counted from 1
    prompt_lengths: Tensor  # of the prompt that the trainer has
    # Where `rollout_func` returned another prompt than its row's:
    given_length: int = 0  # the longest of the rows' own
    given_logps: Tensor | None = None  # scored after the row's own
    differs_from: int = 0  # the first place at which the two differ


@dataclass(frozen=True)
class Trials:
    """The same tokens, scored in several ways with the weights that sampled them."""

    data: Observations  # logits in eval mode, each row alone and unpadded
    temperature: float  # the trainer's
    in_loss: Tensor
    train_mode: tuple[Tensor, Tensor]  # scored twice
    eval_mode: Tensor  # padded, as in the loss
    left_padded: Tensor
    contexts: list[Tensor]  # the ids before each token
    places: Places
    rounding: float  # the relative precision of the forward pass
    processors: list[list[Processor]] | None  # for each token; None for a black box
    request: Request | None  # what a black box was asked to do, where that is known
    neighbours: dict[int, Tensor]  # the sampler's log-prob this many places on
    misread: dict[int, Tensor]  # the token's log-prob under the logits this far on
    pads_in_prompts: bool  # rollout_func returned its prompts padded
    with_rounded_weights: list[Tensor]  # as `eval_mode`, for each 16-bit type
    drift: float | None  # how far the policy has moved since the sampler last agreed with it
    repeatable: bool  # whether the sampler gave equal tokens in equal contexts equal log-probs

    @property
    def is_black_box(self) -> bool:
        return self.processors is None


@dataclass
class EarlierGaps:
    """What earlier steps showed. The names of the fields are stored."""

    baseline: float | None = None  # what remained of the gap when sampler and trainer first agreed
    model: dict[str, Any] | None = None  # the settings last confirmed for a black box

    @property
    def was_exact(self) -> bool:
        return self.baseline is not None and self.baseline < EXACT_FLOOR / 10


def diagnose_gap(trials: Trials, earlier: EarlierGaps) -> tuple[GapDiagnosis, EarlierGaps]:
    """Return the causes of the gap, and what the next call is to know of it.

    `predicted` is what the sampler should have reported, given the causes found so far. What then still lies between
    that and its log-probs is rounding, a stale sampler, or unexplained.
    """
    unpadded = trials.data.predict(SamplerModel(trials.temperature))

    # How large a gap needs no explanation. A black box may round more coarsely than the trainer does.
    logit_size = _logit_size(trials)
    trainer_floor = noise_floor(trials.rounding, logit_size)
    causes, noise = _find_dropout(trials, trainer_floor)
    tight_floor = trainer_floor + _DROPOUT_MARGIN * noise
    floor = max(tight_floor, noise_floor(BF16_ROUNDING, logit_size)) if trials.is_black_box else tight_floor

    # The settings that are known.
    known = _explain_by_settings(trials, floor)
    data = known.data.summary()
    predicted = data.predict(SamplerModel(trials.temperature))
    is_seen_to_be_exact = earlier.was_exact and not _keeps_rounded_weights(trials, predicted, data.logps)
    tolerance = tight_floor if is_seen_to_be_exact else floor

    # What else a black box may have done: read other text, shifted its log-probs, or used settings of its own.
    may_fit = trials.is_black_box and known.is_exact
    other_context = None
    model = None
    if may_fit and not noise:
        other_context = _find_other_context(predicted, data.logps, trials.places, tolerance)
    if other_context is not None:
        cause, remaining = other_context
        causes += [*known.causes, cause]
    else:
        if may_fit and distance(predicted, data.logps) > SMALLEST_EFFECT:
            data, shift = _undo_shift(trials, data, unpadded, tolerance)
            model = _explain_black_box(data, trials.temperature, earlier, tolerance, _DROPOUT_MARGIN * noise)
            predicted = data.predict(model)
            causes += shift + with_fitted(known, _fitted_causes(data, model, trials.temperature), trials.temperature)
        else:
            causes += known.causes
        padding, remaining = _find_padding(trials, unpadded, predicted, data.logps, trainer_floor)
        causes += padding
    if not noise:  # The experiments must reproduce the loss's own scores, or they have explained something else.
        remaining = max(remaining, distance(trials.in_loss, trials.eval_mode))

    # What is left.
    is_stale = other_context is None and _is_stale(trials, earlier, remaining, tolerance, noise)
    if is_stale:
        causes.append(Cause("ratio.stale_sampler", remaining, {"earlier": earlier.baseline, "drift": trials.drift}))
    elif other_context is None and remaining > floor:
        causes.append(Cause("ratio.unexplained", remaining))
    elif not causes:
        causes.append(Cause("ratio.precision", floor))

    still_possible = {cause.code for cause in causes}
    if trials.is_black_box and (earlier.baseline is None or not known.is_exact):
        still_possible.add("ratio.stale_sampler")  # To rule that out takes a step on which the two agreed.
    ruled_out = [name for code, name in _CANDIDATES.items() if code not in still_possible]

    baseline = earlier.baseline
    if baseline is None and remaining <= floor:
        baseline = remaining
    diagnosis = GapDiagnosis(distance(trials.in_loss, trials.data.logps), remaining, floor, causes, ruled_out)
    return diagnosis, EarlierGaps(baseline, vars(model) if model else None)


def _logit_size(trials: Trials) -> float:
    """Return the mean size of the top logit, at the colder of the two temperatures."""
    temperature = trials.temperature
    if trials.request is not None:
        temperature = min(temperature, temperature_of(trials.request.chains[0]))
    return float(trials.data.logits.amax(dim=1).abs().mean()) / temperature


def _find_dropout(trials: Trials, floor: float) -> tuple[list[Cause], float]:
    """Return the cause if two passes in train mode differ, and the noise that this leaves in the gap.

    What dropout did to the sampler cannot be undone afterwards, so that much of the gap stays.
    """
    difference = distance(*trials.train_mode)
    if difference <= max(SMALLEST_EFFECT, floor / 4):
        return [], 0.0
    noise = max(distance(scores, trials.eval_mode) for scores in trials.train_mode)
    if trials.processors:  # A colder sampler magnifies it.
        noise *= max(trials.temperature / temperature_of(trials.processors[0]), 1)
    return [Cause("ratio.dropout", difference, {"scored_twice": difference})], noise


def _explain_by_settings(trials: Trials, floor: float) -> Explained:
    if trials.request is not None:
        return explain_request(trials.data, trials.contexts, trials.request, trials.temperature, floor)
    if trials.processors is not None:
        data, causes = run_processors(trials.data, trials.contexts, trials.processors, trials.temperature)
        return Explained(data, causes, trials.temperature)
    return Explained(trials.data, [], trials.temperature)


def _keeps_rounded_weights(trials: Trials, predicted: Tensor, sampler: Tensor) -> bool:
    """Return whether the sampler holds its weights in 16 bits. It agrees exactly until the trainer's outgrow them."""
    return any(
        distance(predicted + (scores - trials.eval_mode), sampler) < distance(predicted, sampler) / 4
        for scores in trials.with_rounded_weights
    )


def _find_other_context(predicted: Tensor, sampler: Tensor, places: Places, floor: float) -> tuple[Cause, float] | None:
    """If the sampler read other text than the trainer does, return that cause and the gap that is left without it."""
    gaps = (predicted - sampler).abs()
    gap = float(gaps.mean())
    if gap <= floor:
        return None
    if places.given_logps is not None:
        remaining = float((places.given_logps - sampler).abs().mean())
        if remaining < max(floor, gap / 5) and remaining < gap / 2:
            lengths = [int(places.prompt_lengths.max()), places.given_length]
            details = {"where": "prompt", "from_token": places.differs_from, "prompt_lengths": lengths}
            return Cause("ratio.context", gap - remaining, details), remaining
    # Look for a turn, or a length of prompt, before which the two agree and from which on they do not.
    for name, values, fewest_levels in (("turn", places.turns, 2), ("length", places.prompt_lengths, 3)):
        levels = values.unique().tolist()
        if len(levels) < fewest_levels:
            continue
        by_level = [float(gaps[values == level].mean()) for level in levels]
        for index in range(1, len(levels)):
            is_later = values >= levels[index]
            if min(int(is_later.sum()), int((~is_later).sum())) < _FEWEST_TOKENS:
                continue
            earlier_gap = max(by_level[:index])
            agree_before = earlier_gap <= min(floor, float(gaps[is_later].mean()) / 5)
            differ_after = min(by_level[index:]) > max(floor / 2, 5 * earlier_gap)
            if agree_before and differ_after:
                details = {"where": name, f"from_{name}": levels[index]}
                return Cause("ratio.context", gap - earlier_gap, details), earlier_gap
    return None


def _undo_shift(trials: Trials, data: Observations, unpadded: Tensor, floor: float) -> tuple[Observations, list[Cause]]:
    """If the log-probs fit much better one token to either side, return them moved back, and that cause."""
    if data.is_rounding(SamplerModel(trials.temperature), floor):
        return data, []

    def error(candidate: Observations) -> float:
        known = candidate.take(candidate.logps.isfinite())
        if len(known.tokens) < _FEWEST_TOKENS:
            return torch.inf
        return known.error(fit_temperature(known, trials.temperature))

    # Either the log-probs were moved, or they were read from the logits of the wrong place.
    options = [(offset, replace(data, logps=logps)) for offset, logps in trials.neighbours.items()]
    options += [
        (offset, replace(data, logps=data.logps - logps + unpadded)) for offset, logps in trials.misread.items()
    ]
    offset, best = min(options, key=lambda option: error(option[1]))
    if error(best) > 0.4 * error(data):
        return data, []
    return best, [Cause("ratio.token_shift", distance(best.logps, data.logps), {"offset": offset})]


def _explain_black_box(
    data: Observations, temperature: float, earlier: EarlierGaps, tolerance: float, noise: float
) -> SamplerModel:
    """Return the settings that the log-probs show, which are plain sampling where no fit is convincing."""
    data = data.take(data.logps.isfinite())
    plain = SamplerModel(temperature)
    before = data.error(plain)
    if before <= max(noise, SMALLEST_EFFECT) or (not noise and data.is_rounding(plain, tolerance)):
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
    if before < tolerance / 2 and after > _EXACT_FIT:  # On a few distinct tokens, some setting fits any rounding.
        return plain
    # A policy that has sharpened looks in part like a change of temperature. So once the sampler may be stale, only
    # a fit that closes the gap counts.
    closes_the_gap = after <= tolerance and after <= (0.8 if noise else 0.5) * before
    if closes_the_gap or (earlier.baseline is None and after <= 0.35 * before):
        return fitted
    if earlier.model is not None:
        return SamplerModel(**{**earlier.model, "banned": tuple(earlier.model["banned"])})
    return plain


def _only_scales_slightly(model: SamplerModel, temperature: float) -> bool:
    """Rounded weights err alike wherever a token recurs, which a temperature or a penalty this near to 1 imitates."""
    scale = max(abs(model.temperature / temperature - 1), abs(model.repetition_penalty - 1))
    return scale <= _SLIGHT_SCALE and model == SamplerModel(model.temperature, model.repetition_penalty)


def _fitted_causes(data: Observations, model: SamplerModel, temperature: float) -> list[Cause]:
    """Return a cause for each kind of setting in which `model` differs from plain sampling."""
    by_code: dict[str, list[str]] = {}
    for name in model.changed_settings(temperature):
        by_code.setdefault(_CODE_OF_SETTING.get(name, TRUNCATION), []).append(name)
    predicted = data.predict(model)
    causes = []
    for code, names in by_code.items():
        without = data.predict(model.without(names, temperature))
        details: dict[str, Any] = {"settings": {f"{name}={getattr(model, name)}": "the sampler" for name in names}}
        if code == TEMPERATURE:
            details |= {"sampled_at": model.temperature, "scored_at": temperature}
        elif code == TRUNCATION:
            details["kept_mass"] = float((without - predicted).exp().mean())
        causes.append(Cause(code, distance(predicted, without), details))
    return causes


def _find_padding(
    trials: Trials, unpadded: Tensor, predicted: Tensor, sampler: Tensor, floor: float
) -> tuple[list[Cause], float]:
    """Return the cause if padding moves the trainer's scores away from the sampler's, and the gap that is left."""
    gap = distance(predicted, sampler)
    effect = distance(trials.eval_mode, unpadded)
    if effect <= floor:
        return [], gap
    is_padded = trials.left_padded
    only_in_padded_rows = is_padded.any() and distance(trials.eval_mode[~is_padded], unpadded[~is_padded]) < effect / 2
    gap_with_padding = distance(predicted + (trials.eval_mode - unpadded), sampler)
    # A black box may have padded its rows just as the trainer does.
    sampler_is_unaffected = not trials.is_black_box or gap_with_padding - gap > effect / 4
    if only_in_padded_rows and sampler_is_unaffected:
        return [Cause("ratio.padding", effect, {"in_prompt_ids": trials.pads_in_prompts})], gap
    return [], gap_with_padding


def _is_stale(trials: Trials, earlier: EarlierGaps, remaining: float, tolerance: float, noise: float) -> bool:
    """Return whether a black box that once agreed is now off by no more than the updates since then can account for."""
    if not trials.is_black_box or earlier.baseline is None or remaining <= tolerance:
        return False
    if not trials.repeatable and not noise:
        return False
    return trials.drift is None or remaining < 4 * trials.drift  # The drift is unknown only just after a restart.
