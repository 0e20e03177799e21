"""`GRPOTrainer` with taps: what passes through it can be noted. It decides nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig, GRPOTrainer

from ...audit.masks import validate_rollout
from ...core.settings import RunSettings
from ...engine.batches import Batch
from .capture import SamplerCapture
from .isolation import swapped
from .tape import Tape


class TappedTrainer(GRPOTrainer):
    # Narrower than transformers declares them, as they are once `GRPOTrainer` is built.
    args: GRPOConfig
    model: PreTrainedModel
    optimizer: torch.optim.Optimizer
    num_generations: int
    data_collator: Callable[[list[Any]], Any]
    _logs: dict[str, Any]
    _tokenizer: PreTrainedTokenizerBase

    _settings: RunSettings
    _unclipped_norm: Tensor | float | None = None
    _tape: Tape | None = None
    _on_logps: Callable[[Tensor], None] | None = None

    @property
    def _run_folder(self) -> Path:
        return Path(str(self.args.output_dir))

    @property
    def _pad_id(self) -> int:
        return cast(int, self._tokenizer.pad_token_id)

    @property
    def _groups_per_generation(self) -> int:
        return cast(int, self.args.generation_batch_size) // self.num_generations

    def _latest_logs(self, column: str, count: int) -> list[Any]:
        return list(self._logs[column])[-count:]

    @cached_property
    def _capture(self) -> SamplerCapture:
        policy: Any = self.model
        return SamplerCapture(policy.get_base_model() if is_peft_model(policy) else policy, self.args)

    @cached_property
    def _stop_ids(self) -> Tensor:
        given = cast(dict[str, Any], self.args.generation_kwargs or {}).get("eos_token_id") or []
        ids = {*self.eos_token_ids, *([given] if isinstance(given, int) else given)} - {None}
        return torch.tensor(sorted(ids), dtype=torch.long, device=self.accelerator.device)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self._unclipped_norm = super()._get_grad_norm(*args, **kwargs)
        return self._unclipped_norm

    def _forget_the_step(self) -> None:
        """What TRL carries from step to step, as it is in a trainer that was just built."""
        self._step, self._buffered_inputs, self._entropy_window_stats = 0, None, None
        self._last_loaded_step = -1  # vLLM gets the weights whenever the step is another than this.
        self._metrics["train"].clear()
        self._pending_metrics.clear()

    def _roll_out(self, rows: list[dict[str, Any]], tape: Tape) -> Batch:
        # Wrapped on the instance, so that the tape sees what a subclass's overrides return.
        generate, score = (
            partial(tape.generate, self._generate),
            partial(tape.score_rewards, self, self._calculate_rewards),
        )
        rollout_func = self.rollout_func and _validated(self.rollout_func)
        with swapped(self, _tape=tape, _generate=generate, _calculate_rewards=score, rollout_func=rollout_func):
            return super()._generate_and_score_completions(rows)

    def _showing_logps_to(self, look: Callable[[Tensor], None]) -> AbstractContextManager[None]:
        return swapped(self, _on_logps=look)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if (tape := self._tape) is None or not tape.capture:
            return super()._generate_single_turn(*args, **kwargs)
        with ExitStack() as recording:
            recorder = tape.note(lambda: recording.enter_context(self._capture.recording(tape.note)))
            completion_ids, _, *rest = super()._generate_single_turn(*args, **kwargs)
        logps = (recorder and tape.note(lambda: recorder.logps(completion_ids))) or _unknown(completion_ids)
        return completion_ids, logps, *rest  # TRL's tool loop joins the turns.

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        if self._tape is not None and self._tape.skip_scoring and self._tape.is_scoring:
            return torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device), None, None
        model = _with_positions(model) if self._settings.score_with_positions else model
        scores = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
        if self._on_logps is not None:
            self._on_logps(scores[0])
        return scores


def _unknown(completion_ids: list[list[int]]) -> list[list[float]]:
    return [[torch.nan] * len(ids) for ids in completion_ids]


def _validated(rollout_func: Callable[..., Any]) -> Callable[..., Any]:
    def roll_out(prompts: list[Any], trainer: GRPOTrainer) -> Any:
        count = len(prompts)
        validate_rollout(output := rollout_func(prompts, trainer), count)
        return output

    return roll_out


def _with_positions(model: Callable[..., Any]) -> Callable[..., Any]:
    """Count positions from each row's first real token, as `generate` does."""

    def forward(attention_mask: Tensor, **inputs: Any) -> Any:
        position_ids = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        return model(attention_mask=attention_mask, position_ids=position_ids, **inputs)

    return forward
