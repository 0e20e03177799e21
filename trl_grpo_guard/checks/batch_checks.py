"""Checks on which tokens and prompts go into the loss."""

from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from .base import NotChecked, Outcome, Passed, check

_EMPTY_BATCHES = 3
_ROWS_WITH_A_STOP, _EARLY_ENDS = 4, 8


def measure(history: History, record: StepRecord) -> None:
    rollouts, loss = record.rollouts, record.loss
    if rollouts is not None and rollouts.tokens is not None:
        history.add("trained tokens", float(rollouts.tokens.trained.sum()))
    if loss is None or history["stop is trained"].highest > 0:
        return
    history.add("stop is trained", loss.stops[1] / max(loss.stops[0], 1), loss.stops[0])
    if rollouts is not None and rollouts.tokens is not None:
        ends_early = rollouts.tokens.ends_early > 0  # short of the limit, with no stop token
        history.add("ends early", float(ends_early.mean()), ends_early.size)
        history.widen("length of an early end", rollouts.lengths[ends_early])


@check("tokens", Evidence.MODEL)
def trained_tokens(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None or (tokens := rollouts.tokens) is None:
        return
    trained = int(tokens.trained.sum())
    series = history["trained tokens"]
    if trained:
        yield Passed(f"{trained:,} tokens of {rollouts.lengths.size} rollouts can be trained")
    elif series.highest > 0 and series.streak(lambda count: count == 0).points < _EMPTY_BATCHES:
        yield NotChecked("the latest batch had no token to train")
    else:
        truncated = history.facts.objective.mask_truncated_completions and rollouts.truncated.any()
        yield Finding(
            "mask.empty",
            "error",
            history.step,
            "No token is trained.",
            {"summary": f"every rollout is masked, and {rollouts.truncated.mean():.0%} are truncated."},
            "raise max_completion_length, check the end-of-sequence token, or set mask_truncated_completions=False."
            if truncated
            else "in env_mask, mark the model's tokens with 1 and all others with 0.",
        )


@check("tokens", Evidence.MODEL)
def foreign_tokens(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None or (tokens := rollouts.tokens) is None:
        return
    if count := int(tokens.foreign.sum()):
        proof = f"rollout_func marks {count:,} tokens as not sampled, but not in env_mask, where TRL looks."
    elif history.latest.loss and history.latest.loss.filler:
        count, logp = history.latest.loss.filler
        proof = (
            f"{count:,} trained tokens have a sampler log-prob of exactly 0, and one of {logp:.2g} under the policy."
        )
    else:
        yield Passed()
        return
    yield Finding(
        "mask.foreign_tokens",
        "error",
        history.step,
        "Tokens that the model did not write, such as tool replies, are in the loss.",
        {"summary": proof, "tokens": count, "samples": rollouts.samples_where(tokens.foreign > 0)},
        "return the mask from rollout_func as env_mask, with 1 on the model's tokens and 0 on all others.",
    )


@check("tokens", Evidence.MODEL)
def trained_padding(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None or (tokens := rollouts.tokens) is None:
        return
    if not (count := int(tokens.padding.sum())):
        yield Passed()
        return
    yield Finding(
        "mask.padding",
        "warning",
        history.step,
        "Padding after the end of a completion is in the loss.",
        {
            "summary": f"{count:,} of {int(tokens.trained.sum()):,} trained tokens are padding.",
            "tokens": count,
        },
        "cut completion_ids and logprobs after the end-of-sequence token."
        if history.facts.sampler == "rollout_func"
        else "declare every stop token in model.generation_config.eos_token_id, not only in generation_kwargs.",
    )


@check("tokens", Evidence.MODEL)
def trained_stop(history: History) -> Iterator[Outcome]:
    stops = history["stop is trained"]
    if stops.highest > 0:
        yield Passed()
        return
    early = history["ends early"].recent(weight=256)
    # Those that all end at one or two lengths have met another limit.
    if early.total >= max(_EARLY_ENDS, early.weight / 5) and history.span("length of an early end") >= 2:
        proof = f"{early.total:,.0f} of {early.weight:,.0f} completions end short of the limit with none."
        fix = "keep the end-of-sequence token at the end of completion_ids."
    elif stops.weight >= _ROWS_WITH_A_STOP:
        proof = f"it is outside the mask in all {stops.weight:,.0f} trained rows that hold one."
        fix = "when pad and EOS are one token, ids != pad_token_id masks both. Build the mask from each row's length."
    else:
        return
    message = "The end-of-sequence token is never in the loss, so stopping is never trained."
    yield Finding("mask.eos", "warning", history.step, message, {"summary": proof}, fix)


@check("tokens", Evidence.MODEL)
def double_bos(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None or (tokens := rollouts.tokens) is None:
        return
    if not tokens.double_bos.any():
        yield Passed()
        return
    yield Finding(
        "prompt.double_bos",
        "warning",
        history.step,
        "Prompts start with two BOS tokens, which the model will not see in use.",
        {
            "summary": f"{tokens.double_bos.mean():.0%} of this batch's prompts do.",
            "samples": rollouts.samples_where(tokens.double_bos > 0, most=1),
        },
        "pass prompts as messages and let the trainer apply the chat template, or leave the BOS out of the text. "
        "In rollout_func, tokenize templated text with add_special_tokens=False.",
    )


@check("signal", Evidence.ROLLOUTS)
def mixed_prompts(history: History) -> Iterator[Outcome]:
    if (rollouts := history.latest.rollouts) is None:
        return
    differs = np.abs(rollouts.prompt_hashes - rollouts.prompt_hashes[:, :1]) > 0
    if not differs.any():
        yield Passed()
        return
    group = int(differs.any(axis=1).argmax())
    yield Finding(
        "group.mixed_prompts",
        "warning",
        history.step,
        "Rollouts of different prompts are compared as one group, so advantages measure the prompt.",
        {
            "summary": f"{differs.any(axis=1).sum()} of {len(differs)} groups hold more than one prompt.",
            "samples": [rollouts.sample(group), rollouts.sample(group, int(differs[group].argmax()))],
        },
        "return rollouts in the order of the prompts given, and make an environment's reset() depend on its row "
        "alone, for instance through a seed column.",
    )
