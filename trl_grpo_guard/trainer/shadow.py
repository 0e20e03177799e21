"""Evaluation on held-out prompts, with its own grader, environments and random stream."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from ..monitor.errors import attempt, catching
from ..monitor.findings import Finding, make_finding
from ..monitor.monitor import Monitor
from ..monitor.records import RunFacts, ShadowResult
from ..monitor.rollouts import as_sample
from ..routing.assembly import Round
from ..routing.batches import rounded_up
from ..routing.feeds import content_key
from ..routing.groups import success_column, weighted_total
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .rewards import RewardModel, call_for_scores
from .rollouts import Trace, without_logging
from .scoring import in_mode

_STREAM_ROWS_COMPARED = 10_000
_SAMPLES = 3
_TEXTS = ("prompt", "completion")


def shadow_rows(dataset: Any, most: int, needs_prompt: bool) -> list[dict[str, Any]]:
    """The same rows for every evaluation, so that a trend is not a change of prompts."""
    if not isinstance(dataset, Dataset | IterableDataset | list):
        raise ValueError(f"shadow_dataset must be a Dataset or an IterableDataset, not {type(dataset).__name__}.")
    if isinstance(dataset, IterableDataset):
        rows = list(islice(dataset, most))
    else:
        rows = [dataset[index] for index in sorted(np.random.default_rng(0).permutation(len(dataset))[:most].tolist())]
    if not rows:
        raise ValueError("shadow_dataset has no rows.")
    if needs_prompt and "prompt" not in rows[0]:
        raise ValueError(f"shadow_dataset needs a 'prompt' column, and has only {', '.join(rows[0])}.")
    return rows


def _overlap(rows: list[dict[str, Any]], train_dataset: Dataset | IterableDataset, step: int) -> Finding | None:
    streaming = isinstance(train_dataset, IterableDataset)
    train = train_dataset.take(_STREAM_ROWS_COMPARED) if streaming else train_dataset
    shared = [column for column in next(iter(train)) if column in rows[0]]
    # Where prompts are all alike, as under an environment, it is the other columns that tell rows apart.
    distinct_prompts = len({content_key(row.get("prompt")) for row in rows})
    by_prompt = "prompt" in shared and distinct_prompts > len(rows) / 2 and not {"image", "images"} & set(shared)
    columns = ["prompt"] if by_prompt else shared
    if not columns:
        return None
    keys = [content_key([row[column] for column in columns]) for row in rows]
    unseen = set(keys)
    for chunk in train.iter(batch_size=1000):
        unseen.difference_update(content_key(values) for values in zip(*(chunk[c] for c in columns), strict=True))
    count = sum(key not in unseen for key in keys)
    if not count:
        return None
    return make_finding("hacking.shadow_overlap", step, evidence={"rows": count}, rows_in_use=len(rows))


class Shadow:
    def __init__(
        self, trainer: TRLTrainer, facts: RunFacts, added: AddedArguments, ranks: Ranks, monitor: Monitor
    ) -> None:
        self._trainer, self._facts, self._added = trainer, facts, added
        self._ranks, self._monitor = ranks, monitor
        self._environments: dict[Any, list[Any]] = {}
        self._errors: list[str] = []  # A grader that raised on one rank alone would leave the others waiting.

    def find_overlap(self, step: int) -> list[Finding]:
        if not (self._facts.has_shadow and self._added.has_dataset):
            return []
        with own_randomness(self._ranks.device):
            overlap, error = attempt(lambda: _overlap(self._added.shadow_rows, self._trainer.train_dataset, step))
        if error:
            self._monitor.switch_off("shadow_overlap", error)
        return [overlap] if overlap else []

    def evaluate(self, step: int, latest: Round | None) -> ShadowResult | None:
        """`latest` is a training round whose environments still hold their final state."""
        if self._monitor.is_off("shadow_gap"):
            return None
        results, error = self._ranks.attempt(partial(self._evaluate, step, latest), has_collectives=True)
        error = error or next(chain(*self._ranks.objects(self._errors[:1])), None)
        if error:
            self._monitor.switch_off("shadow_gap", error)
            return None
        return results[self._ranks.index]

    def _evaluate(self, step: int, latest: Round | None) -> ShadowResult:
        trainer = self._trainer
        rows, size = self._added.shadow_rows, trainer._groups_per_generation * trainer.num_generations
        seed = content_key(["shadow", trainer.args.seed, step, trainer._random_stream]) % 2**32
        with (
            own_randomness(self._ranks.device, seed),
            without_logging(trainer, size, self._environments),
            in_mode(trainer.model, training=False),
            _fit_to_train_after_an_error(trainer),
            # Continuous batching puts the model back into training mode, by which TRL chooses the size of a group.
            patched(trainer, num_generations_eval=1, num_generations=1),
            patched(trainer.model, generate=partial(self._generate_or_end, trainer.model.generate)),
        ):
            failed = self._rewarded_but_failed(latest) if latest and self._added.shadow_reward_funcs else []
            scores, samples = [], []
            for start in range(0, len(rows), size):
                chunk = rows[start : start + size]
                trainer.model.eval()
                scores += self._score(chunk)
                texts = (trainer._latest_logs(name, rounded_up(len(chunk), self._ranks.count)) for name in _TEXTS)
                samples += list(zip(*texts, strict=True))[: len(chunk)]
        lowest = np.argsort(scores)[:_SAMPLES]
        fallback = [as_sample(*samples[index], shadow_score=scores[index]) for index in lowest]
        return ShadowResult(np.array(scores), failed or fallback)

    def _generate_or_end(self, generate: Any, *args: Any, **inputs: Any) -> Any:
        """A rank whose memory runs out answers with empty completions, and so stays in step through TRL's gathers."""
        trainer = self._trainer
        if self._ranks.share_the_model or trainer.rollout_func:
            return generate(*args, **inputs)
        with catching(self._errors):
            return generate(*args, **inputs)
        return torch.nn.functional.pad(inputs["input_ids"], (0, 1), value=trainer.eos_token_ids[0])

    def _score(self, rows: list[dict[str, Any]]) -> list[float]:
        even = [rows[index % len(rows)] for index in range(rounded_up(len(rows), self._ranks.count))]
        mine = [copy.deepcopy(row) for row in even[self._ranks.my_part(len(even))]]
        graded = np.full(len(mine), math.nan)

        def grade(arguments: dict[str, Any]) -> None:
            with catching(self._errors):
                graded[:] = self._grade(arguments)

        trace = Trace(skip_scoring=True, grade=grade if self._added.shadow_reward_funcs else None, errors=self._errors)
        self._trainer._roll_out(mine, trace)
        column = success_column(self._facts.settings, self._facts.reward_names)
        if trace.rewards is None:
            scores = self._ranks.stack(graded)
        elif column is None:
            scores = weighted_total(trace.rewards[:, 0], self._facts.reward_weights)
        else:
            scores = trace.rewards[:, 0, column]
        return scores[: len(rows)].tolist()

    def _grade(self, arguments: dict[str, Any]) -> np.ndarray:
        graders, trainer = self._added.shadow_reward_funcs, self._trainer
        with ExitStack() as models:
            # All of them first: a grader that raised on one rank would keep that rank from a later one's gather.
            for grader in graders:
                if isinstance(grader, RewardModel):
                    models.enter_context(grader.ready_on(self._ranks.device))
            scores = np.stack([call_for_scores(trainer, grader, arguments) for grader in graders], axis=1)
        return weighted_total(scores, [1.0] * len(graders))

    def grade_round(self, played: Round) -> tuple[np.ndarray, str]:
        """Return the grades of all ranks' rollouts, and the type of the exception if the grader raised.

        It may need a column that only the shadow rows have. The environments must still hold their final state.
        """
        graded, error = np.full(len(played.arguments["prompts"]), math.nan), ""
        try:
            graded = self._grade(played.arguments | {"log_metric": lambda *_, **__: None})
        except Exception as raised:
            error = type(raised).__name__
        return self._ranks.stack(graded).reshape(played.rollouts.total.shape), max(self._ranks.objects(error))

    def _rewarded_but_failed(self, latest: Round) -> list[dict[str, Any]]:
        """Training completions with a high reward that the shadow grader fails."""
        rollouts, graded = latest.rollouts, self.grade_round(latest)[0]
        usable = np.isfinite(graded + rollouts.score) & (rollouts.kinds != "stage")[:, None]
        if not usable.any():
            return []
        is_well_paid = rollouts.score >= (rollouts.score[usable].min() + rollouts.score[usable].max()) / 2
        has_a_low_grade = graded <= (graded[usable].min() + graded[usable].max()) / 2
        failed = usable & is_well_paid & has_a_low_grade & (graded < rollouts.score)
        places = sorted(map(tuple, np.argwhere(failed)), key=lambda place: -rollouts.score[place])[:_SAMPLES]
        return [rollouts.sample(*place) | {"shadow_score": graded[place]} for place in places]


@contextmanager
def _fit_to_train_after_an_error(trainer: TRLTrainer) -> Iterator[None]:
    """To generate, TRL takes off activation checkpointing and ZeRO-3's hooks. An error leaves them off."""
    utils = import_module("trl.models.utils")
    with utils.disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs):
        try:
            yield
        except Exception:
            if trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3:
                utils.remove_hooks(trainer.model_wrapped)  # They may still be on, and must not run twice.
                utils.add_hooks(trainer.model_wrapped)
            raise
