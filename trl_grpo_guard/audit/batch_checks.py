"""Checks on which tokens and prompts go into the loss."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord


@dataclass
class TrainedTokens(Check):
    link = "tokens"
    needs = Evidence.MODEL
    empty_batches: int = 0
    ever_trained: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or (tokens := rollouts.tokens) is None:
            return
        trained = int(tokens.trained.sum())
        self.empty_batches = 0 if trained else self.empty_batches + 1
        self.ever_trained |= trained > 0
        if trained:
            yield Passed(f"{trained:,} tokens of {rollouts.lengths.size} rollouts can be trained")
        elif self.ever_trained and self.empty_batches < 3:
            yield NotChecked("the latest batch had no token to train")
        else:
            truncated = record.run.objective.mask_truncated_completions and rollouts.truncated.any()
            yield Finding(
                "mask.empty",
                "error",
                record.step,
                "No token is trained.",
                {"summary": f"every rollout is masked, and {rollouts.truncated.mean():.0%} are truncated."},
                "raise max_completion_length, check the end-of-sequence token, or set mask_truncated_completions=False."
                if truncated
                else "in env_mask, mark the model's tokens with 1 and all others with 0.",
            )


class ForeignTokens(Check):
    link = "tokens"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or (tokens := rollouts.tokens) is None:
            return
        if count := int(tokens.foreign.sum()):
            proof = f"rollout_func marks {count:,} tokens as not sampled, but not in env_mask, where TRL looks."
        elif record.loss and record.loss.filler:
            count, logp = record.loss.filler
            proof = (
                f"{count:,} trained tokens have a sampler log-prob of exactly 0, and one of "
                f"{logp:.2g} under the policy."
            )
        else:
            yield Passed()
            return
        yield Finding(
            "mask.foreign_tokens",
            "error",
            record.step,
            "Tokens that the model did not write, such as tool replies, are in the loss.",
            {"summary": proof, "tokens": count, "samples": rollouts.samples_where(tokens.foreign > 0)},
            "return the mask from rollout_func as env_mask, with 1 on the model's tokens and 0 on all others.",
        )


class TrainedPadding(Check):
    link = "tokens"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or (tokens := rollouts.tokens) is None:
            return
        if not (count := int(tokens.padding.sum())):
            yield Passed()
            return
        yield Finding(
            "mask.padding",
            "warning",
            record.step,
            "Padding after the end of a completion is in the loss.",
            {
                "summary": f"{count:,} of {int(tokens.trained.sum()):,} trained tokens are padding.",
                "tokens": count,
            },
            "cut completion_ids and logprobs after the end-of-sequence token."
            if record.run.sampler == "rollout_func"
            else "declare every stop token in model.generation_config.eos_token_id, not only in generation_kwargs.",
        )


@dataclass
class TrainedStop(Check):
    link = "tokens"
    needs = Evidence.MODEL
    with_stop: int = 0  # rows
    rollouts: int = 0
    early_lengths: list[float] = field(default_factory=list)  # of those that end short of the limit with no stop token
    is_trained: bool = False

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if self.is_trained or record.loss is None:
            return
        self.with_stop, self.is_trained = self.with_stop + record.loss.stops[0], record.loss.stops[1] > 0
        if (rollouts := record.rollouts) is not None and rollouts.tokens is not None and self.rollouts < 256:
            self.rollouts += rollouts.total.size
            self.early_lengths += rollouts.lengths[rollouts.tokens.ends_early > 0].tolist()
        if self.is_trained:
            self.early_lengths = []
            yield Passed()
        elif len(set(self.early_lengths)) > 2 and len(self.early_lengths) >= max(8, self.rollouts / 5):
            proof = f"{len(self.early_lengths):,} of {self.rollouts:,} completions end short of the limit with none."
            yield self._finding(record.step, proof, "keep the end-of-sequence token at the end of completion_ids.")
        elif self.with_stop >= 4:
            proof = f"it is outside the mask in all {self.with_stop:,} trained rows that hold one."
            fix = (
                "when pad and EOS are one token, ids != pad_token_id masks both. Build the mask from each row's length."
            )
            yield self._finding(record.step, proof, fix)

    def _finding(self, step: int, proof: str, fix: str) -> Finding:
        message = "The end-of-sequence token is never in the loss, so stopping is never trained."
        return Finding("mask.eos", "warning", step, message, {"summary": proof}, fix)


class DoubleBos(Check):
    link = "tokens"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or (tokens := rollouts.tokens) is None:
            return
        if not tokens.double_bos.any():
            yield Passed()
            return
        yield Finding(
            "prompt.double_bos",
            "warning",
            record.step,
            "Prompts start with two BOS tokens, which the model will not see in use.",
            {
                "summary": f"{tokens.double_bos.mean():.0%} of this batch's prompts do.",
                "samples": rollouts.samples_where(tokens.double_bos > 0, most=1),
            },
            "pass prompts as messages and let the trainer apply the chat template, or leave the BOS out of the text. "
            "In rollout_func, tokenize templated text with add_special_tokens=False.",
        )


class MixedPrompts(Check):
    link = "signal"
    needs = Evidence.ROLLOUTS

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None:
            return
        differs = np.abs(rollouts.prompt_hashes - rollouts.prompt_hashes[:, :1]) > 0
        if not differs.any():
            yield Passed()
            return
        group = int(differs.any(axis=1).argmax())
        yield Finding(
            "group.mixed_prompts",
            "warning",
            record.step,
            "Rollouts of different prompts are compared as one group, so advantages measure the prompt.",
            {
                "summary": f"{differs.any(axis=1).sum()} of {len(differs)} groups hold more than one prompt.",
                "samples": [rollouts.sample(group), rollouts.sample(group, int(differs[group].argmax()))],
            },
            "return rollouts in the order of the prompts given, and make an environment's reset() depend on its row "
            "alone, for instance through a seed column.",
        )
