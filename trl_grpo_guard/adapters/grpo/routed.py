"""TRL counts on full batches from one round of generation. These keep it right on the batches that routing makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from accelerate.utils import is_peft_model
from torch import Tensor

from ...engine.batches import Batch, loss_mask
from ..ranks import Ranks
from .isolation import swapped
from .tapped import TappedTrainer


@contextmanager
def split_by_actual_size(trainer: TappedTrainer) -> Iterator[None]:
    """TRL sorts each optimizer step's rows by length, and finds the steps from the configured size of a micro-batch.

    Given fewer rows it would sort across steps, and train the short completions first and the long ones last.
    """
    generate, args = trainer._generate_and_score_completions, trainer.args
    with ExitStack() as stack:

        def generate_and_resize(rows: list[dict[str, Any]]) -> Batch:
            batch = generate(rows)
            size = max(len(batch["prompt_ids"]) // (args.steps_per_generation or 1), 1)
            stack.enter_context(swapped(args, per_device_train_batch_size=size))
            return batch

        stack.enter_context(swapped(trainer, _generate_and_score_completions=generate_and_resize))
        yield


@contextmanager
def positions_without_padding(trainer: TappedTrainer) -> Iterator[None]:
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
def no_effect_if_empty(trainer: TappedTrainer, micro_batches: Callable[[], Sequence[Batch]]) -> Iterator[None]:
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
            stack.enter_context(swapped(optimizer, step=lambda *a, **k: None if is_empty() else step(*a, **k)))
        yield
    if is_last and trainer.use_adaptive_entropy and is_empty():
        trainer.entropy_coef, trainer._last_world_entropy = entropy_state
        trainer._metrics["train"]["entropy_coef"][-1:] = [trainer.entropy_coef]
