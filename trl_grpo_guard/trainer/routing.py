"""What routing needs of the trainer: its rows, and TRL kept right on batches of any size."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from trl import GRPOTrainer

from ..monitor.records import RunFacts
from ..routing.batches import SOLUTION_WEIGHT, Batch, loss_mask
from ..routing.feeds import Feed, IndexedFeed, StreamFeed
from ..routing.scheduler import LedgerScheduler, Scheduler, UniformScheduler
from ..routing.teaching import Teacher
from ..settings import RunSettings
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Ranks
from .repairs import with_positions_of_real_tokens
from .solutions import SolutionScorer


def build_scheduler(trainer: TRLTrainer, settings: RunSettings, added: AddedArguments) -> Scheduler:
    if type(trainer)._get_train_sampler is not GRPOTrainer._get_train_sampler:
        raise ValueError(
            "group_routing chooses the prompts itself, and would ignore this subclass's _get_train_sampler. To set "
            "the order, sort the dataset and use shuffle_dataset=False."
        )
    feed = _build_feed(trainer.train_dataset, bool(trainer.shuffle_dataset), trainer.args.seed, settings.task_column)
    if not added.keeps_ledger(settings):
        return UniformScheduler(feed)
    return LedgerScheduler(feed, added.curriculum(settings), settings, trainer._groups_per_generation)


def build_teacher(trainer: TRLTrainer, facts: RunFacts, scheduler: Scheduler, ranks: Ranks) -> Teacher:
    # In another order than the scheduler's, or it would sample the rows that were just taught.
    seed = trainer.args.seed + 1_000_003
    feed = _build_feed(trainer.train_dataset, bool(trainer.shuffle_dataset), seed, facts.settings.task_column)
    scorer = SolutionScorer(trainer, facts, ranks)
    return Teacher(scorer.score, feed, scheduler.ledger, facts, trainer._groups_per_generation, ranks)


def _build_feed(dataset: Dataset | IterableDataset, shuffles: bool, seed: int, task_column: str | None) -> Feed:
    """The training rows. The first pass is in the order that TRL takes them."""
    if isinstance(dataset, IterableDataset):
        return StreamFeed(dataset.shuffle(seed=seed) if shuffles else dataset)
    label = None
    if isinstance(dataset, Dataset) and task_column in dataset.column_names:
        # With no format, so that a transform that loads images is not run for a row that is passed over.
        label = dataset.with_format(None).select_columns(task_column).__getitem__
    return IndexedFeed(dataset, shuffles, seed, label)


def blank_like(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    if isinstance(dataset, IterableDataset):
        return IterableDataset.from_generator(_blank_rows)
    return Dataset.from_dict({"prompt": [""] * len(dataset)})


def _blank_rows() -> Iterator[dict[str, str]]:
    return ({"prompt": ""} for _ in itertools.count())


def warn_if_changed(row: dict[str, Any], trainer_name: str) -> None:
    """`row` is from the loader of `blank_like`."""
    if row != {"prompt": ""}:
        warnings.warn(
            f"group_routing reads train_dataset itself, so what {trainer_name} does to the loader's rows has no "
            "effect. Do it in self.data_collator, or with train_dataset.with_transform.",
            stacklevel=2,
        )


def micro_batches_of(trainer: TRLTrainer, batch: Batch) -> AbstractContextManager[None]:
    """TRL sorts each optimizer step's rows by length, and finds the steps from the configured size of a micro-batch.

    Given fewer rows it would sort across steps, and train the short completions first and the long ones last.
    """
    size = max(len(batch["prompt_ids"]) // (trainer.args.steps_per_generation or 1), 1)
    return patched(trainer.args, per_device_train_batch_size=size)


@contextmanager
def positions_without_padding(trainer: TRLTrainer) -> Iterator[None]:
    """Prompt tuning puts its tokens before the padding, and PEFT counts that padding in the positions.

    Joining rounds pads a row anew, so it would be scored further from those tokens than it was sampled.
    """
    policy: Any = trainer.model
    with ExitStack() as stack:
        if is_peft_model(policy) and policy.active_peft_config.is_prompt_learning and not trainer._is_vlm:
            base = policy.get_base_model()
            stack.enter_context(base.register_forward_pre_hook(with_positions_of_real_tokens, with_kwargs=True))
        yield


@contextmanager
def no_effect_if_empty(trainer: TRLTrainer, micro_batches: Callable[[], Sequence[Batch]]) -> Iterator[None]:
    """For one micro-step. Two things happen inside the last of a step, before the guard could skip the update.

    The adaptive entropy bonus takes no tokens for an entropy of 0, and DeepSpeed steps its optimizer.
    """

    @cache
    def is_empty(of_rollouts: bool = False) -> bool:
        counted = [batch for batch in micro_batches() if not (of_rollouts and SOLUTION_WEIGHT in batch)]
        has_tokens = any(bool(loss_mask(batch).any()) for batch in counted)
        return not any(Ranks(trainer.accelerator).objects(has_tokens))

    is_last = trainer.accelerator.sync_gradients
    entropy_state = trainer.entropy_coef, trainer._last_world_entropy
    with ExitStack() as stack:
        if is_last and trainer.is_deepspeed_enabled:
            # The engine's own step must still run, as it clears the gradients and moves the schedule on.
            optimizer: Any = trainer.model_wrapped.basic_optimizer
            step = optimizer.step
            stack.enter_context(patched(optimizer, step=lambda *a, **k: None if is_empty() else step(*a, **k)))
        yield
    if is_last and trainer.use_adaptive_entropy and is_empty(of_rollouts=True):
        trainer.entropy_coef, trainer._last_world_entropy = entropy_state
        trainer._metrics["train"]["entropy_coef"][-1:] = [trainer.entropy_coef]
