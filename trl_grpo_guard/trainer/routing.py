"""What routing needs of the trainer: its rows, prompts' hidden states, and TRL kept right on batches of any size."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer

from ..routing.batches import Batch, loss_mask
from ..routing.choosing import Scheduler, UniformScheduler
from ..routing.feeds import Feed, IndexedFeed, StreamFeed
from ..routing.predicted import PredictedScheduler
from ..routing.scheduler import LedgerScheduler
from ..routing.stages import Ladder, hint_stages
from ..settings import RunSettings
from .arguments import AddedArguments
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .scoring import in_mode

_DEPTH = 2 / 3  # The last layers turn to the next token, and say less of the prompt as a whole.


_BLANK_ROW = {"prompt": ""}


def build_scheduler(trainer: TRLTrainer, settings: RunSettings, added: AddedArguments) -> Scheduler:
    if type(trainer)._get_train_sampler is not GRPOTrainer._get_train_sampler:
        raise ValueError(
            "group_routing chooses the prompts itself, and would ignore this subclass's _get_train_sampler. To set "
            "the order, sort the dataset and use shuffle_dataset=False."
        )
    feed = _build_feed(trainer.train_dataset, bool(trainer.shuffle_dataset), trainer.args.seed, settings.task_column)
    if not added.keeps_ledger(settings):
        return UniformScheduler(feed)
    ladder = Ladder(added.stage_func, hint_stages(settings.hint_column) if settings.hint_column else None)
    groups, has_kl = trainer._groups_per_generation, bool(trainer.args.beta) and settings.kl_mode == "loss"
    if settings.prompt_selection == "predicted":
        return PredictedScheduler(feed, ladder, settings, groups, has_kl, PolicyReader(trainer))
    return LedgerScheduler(feed, ladder, settings, groups, has_kl)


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
    return (dict(_BLANK_ROW) for _ in itertools.count())


def warn_if_changed(row: dict[str, Any], trainer_name: str) -> None:
    if row != _BLANK_ROW:
        warnings.warn(
            f"group_routing reads train_dataset itself, so what {trainer_name} does to the loader's rows has no "
            "effect. Do it in self.data_collator, or with train_dataset.with_transform.",
            stacklevel=2,
        )


@contextmanager
def split_by_actual_size(trainer: TRLTrainer) -> Iterator[None]:
    """TRL sorts each optimizer step's rows by length, and finds the steps from the configured size of a micro-batch.

    Given fewer rows it would sort across steps, and train the short completions first and the long ones last.
    """
    generate, args = trainer._generate_and_score_completions, trainer.args
    with ExitStack() as stack:

        def generate_and_resize(rows: list[dict[str, Any]]) -> Batch:
            batch = generate(rows)
            size = max(len(batch["prompt_ids"]) // (args.steps_per_generation or 1), 1)
            stack.enter_context(patched(args, per_device_train_batch_size=size))
            return batch

        stack.enter_context(patched(trainer, _generate_and_score_completions=generate_and_resize))
        yield


@contextmanager
def positions_without_padding(trainer: TRLTrainer) -> Iterator[None]:
    """Prompt tuning puts its tokens before the padding, and PEFT counts that padding in the positions.

    Joining rounds pads a row anew, so it would be scored further from those tokens than it was sampled.
    """

    def count_real_tokens(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        mask, embeddings = inputs.get("attention_mask"), inputs.get("inputs_embeds")
        new = inputs.get("input_ids") if embeddings is None else embeddings
        if not isinstance(mask, Tensor) or mask.dim() != 2 or new is None:
            return None
        return args, inputs | {"position_ids": (mask.long().cumsum(dim=1) - 1).clamp(min=0)[:, -new.size(1) :]}

    policy: Any = trainer.model
    with ExitStack() as stack:
        if is_peft_model(policy) and policy.active_peft_config.is_prompt_learning and not trainer._is_vlm:
            stack.enter_context(policy.get_base_model().register_forward_pre_hook(count_real_tokens, with_kwargs=True))
        yield


@contextmanager
def no_effect_if_empty(trainer: TRLTrainer, micro_batches: Callable[[], Sequence[Batch]]) -> Iterator[None]:
    """For one micro-step. Two things happen inside the last of a step, before the guard could skip the update.

    The adaptive entropy bonus takes no tokens for an entropy of 0, and DeepSpeed steps its optimizer.
    """

    @cache
    def is_empty() -> bool:
        has_tokens = any(bool(loss_mask(batch).any()) for batch in micro_batches())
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
    if is_last and trainer.use_adaptive_entropy and is_empty():
        trainer.entropy_coef, trainer._last_world_entropy = entropy_state
        trainer._metrics["train"]["entropy_coef"][-1:] = [trainer.entropy_coef]


class _DeepEnough(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class PolicyReader:
    """The trainer, as routing's `PromptReader`. Weights, modes and random streams stay untouched."""

    def __init__(self, trainer: TRLTrainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self.error: str | None = None

    def hidden_states(self, rows: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self.error is not None:
            return None
        # A sharded model needs as many forward passes on every rank.
        padded = [*rows, *[rows[-1]] * (-len(rows) % self._ranks.count)]
        with own_randomness(self._ranks.device), in_mode(self._trainer.model, training=False):
            states, self.error = self._ranks.attempt(lambda: self._read(padded[self._ranks.my_part(len(padded))]))
        if self.error is not None:
            return None
        return np.nan_to_num(np.concatenate(states)[: len(rows)], posinf=0, neginf=0)

    def agreed(self, scores: np.ndarray) -> np.ndarray:
        return self._ranks.objects(scores)[0]

    @cached_property
    def _layer(self) -> torch.nn.Module:
        model = self._trainer.model
        count = model.config.get_text_config().num_hidden_layers
        stacks = [
            module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == count and "vis" not in name
        ]
        if not stacks:
            raise ValueError(f"The model has no list of {count} layers to read a hidden state from.")
        return stacks[0][max(round(_DEPTH * count), 1) - 1]

    def _read(self, rows: list[dict[str, Any]]) -> np.ndarray:
        trainer = self._trainer
        rows = trainer.data_collator([dict(row) for row in rows])
        names = [row.get("environment") if trainer._multi_environment else None for row in rows]
        with patched(trainer, _batch_environments=names):
            ids = trainer._tokenize_prompts([_text_of(row.get("prompt")) for row in rows])[0]
        size = trainer.args.per_device_train_batch_size
        return torch.cat([self._forward(ids[at : at + size]) for at in range(0, len(ids), size)]).numpy()

    def _forward(self, prompts: list[list[int]]) -> Tensor:
        trainer, seen = self._trainer, []
        # Padded on the right, so that no token's position moves, and by one token more for TRL to score.
        ids = pad_sequence([torch.tensor([*row, trainer._pad_id]) for row in prompts], True, trainer._pad_id)
        lengths = torch.tensor([len(row) for row in prompts])
        mask = (torch.arange(ids.size(1)) <= lengths[:, None]).long()

        def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            # Counted from the end, as prompt tuning puts tokens of its own in front.
            seen.append(states[torch.arange(len(prompts)), lengths - 1 - ids.size(1)].float().cpu())
            if not trainer._is_sharded:  # These follow a pass to its end.
                raise _DeepEnough

        with self._layer.register_forward_hook(keep), suppress(_DeepEnough):
            device = self._ranks.device
            trainer._get_per_token_logps_and_entropies(trainer.model, ids.to(device), mask.to(device), 1)
        return seen[0]


def _text_of(prompt: Any) -> Any:
    """The prompt without its images. An environment's row may have no prompt."""
    if isinstance(prompt, str):
        return prompt
    return [
        {**message, "content": [part for part in message["content"] if part.get("type") == "text"]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt or [{"role": "user", "content": ""}]
    ]
