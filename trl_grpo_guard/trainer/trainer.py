"""`GRPOTrainer` with the guard attached. Overrides only: each calls `super()`, and changes what goes in or out."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas
import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig, GRPOTrainer

from ..checks.base import Check, CheckFunc
from ..doctor.diagnosis import diagnose
from ..learned.table import as_frame
from ..monitor.checklist import as_checks
from ..monitor.findings import Finding, Findings
from ..monitor.snapshot import Verdict
from ..objective.advantages import StepRewardFunc
from ..report.audit import Diagnosis
from ..report.files import keep_off_the_hub
from ..routing import batches
from ..routing.ledger import Ledger
from ..routing.stages import StageFunc
from ..settings import GuardSettings, RunSettings
from . import compat, defaults, routing, scoring
from .arguments import AddedArguments, apply_repairs
from .checkpointing import RollbackSignal
from .compat import TRLTrainer, patched
from .diagnosis import DiagnosedTrainer
from .loss import ShapedLoss
from .rewards import RewardShaped, as_functions, as_graders
from .session import GuardSession
from .shadow import shadow_rows

_TRL_SIGNATURE = inspect.signature(GRPOTrainer.__init__)


class GuardedGRPOTrainer(TRLTrainer):
    """A drop-in [`trl.GRPOTrainer`] that audits the run. With the default settings it trains exactly as TRL does.

    It takes every argument of `GRPOTrainer`, with a [`GuardedGRPOConfig`] or a plain `GRPOConfig`, and these:

    Args:
        stage_func: Maps a row to a list of column overrides, easiest first. The row itself is the last stage.
        step_reward_funcs: Called as reward functions are, and also with `tokenizer` and `model_masks`. For each
            completion they return a list of (index of the step's last token, reward).
        shadow_dataset: Held-out prompts, never trained on.
        shadow_reward_funcs: An independent grader for them: functions or reward models. By default, `reward_funcs`.
        behavior_funcs: Reward-shaped functions that are only watched.
        checks: Functions from a [`StepRecord`] to findings, run like the built-in checks.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        compat.put_guard_first(cls)
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        *trl_args: Any,
        stage_func: StageFunc | None = None,
        step_reward_funcs: StepRewardFunc | Sequence[StepRewardFunc] | None = None,
        shadow_dataset: Dataset | IterableDataset | None = None,
        shadow_reward_funcs: RewardShaped | str | Sequence[RewardShaped | str] | None = None,
        behavior_funcs: RewardShaped | Sequence[RewardShaped] | None = None,
        checks: Check | CheckFunc | Sequence[Check | CheckFunc] | None = None,
        **trl_kwargs: Any,
    ) -> None:
        compat.check_trl()
        if misplaced := sorted(trl_kwargs.keys() & {item.name for item in fields(GuardSettings)}):
            raise TypeError(f"Set {', '.join(misplaced)} in args=GuardedGRPOConfig(...), and not on the trainer.")
        given = inspect.signature(super().__init__).bind(*trl_args, **trl_kwargs).arguments | trl_kwargs
        _require_grpo_config(given.get("args"))
        self._settings = RunSettings.of(given.get("args"))
        self._added = AddedArguments(
            stage_func,
            as_functions("step_reward_funcs", step_reward_funcs),
            as_graders(shadow_reward_funcs),
            as_functions("behavior_funcs", behavior_funcs),
            as_checks(checks),
            has_dataset=given.get("train_dataset") is not None,
        )
        if shadow_dataset is not None:
            needs_prompt = given.get("environment_factory") is None
            self._added.shadow_rows = shadow_rows(shadow_dataset, self._settings.shadow_size, needs_prompt)
        self._added.validate(given.get("args"), self._settings, given.get("train_dataset"))
        level = getattr(given.get("args"), "importance_sampling_level", "token")
        reshaping = self._added.reshaping_the_loss(self._settings, level)
        if reshaping and (owner := compat.replacement() or compat.replaced_by(type(self), "_compute_loss")):
            raise compat.cannot_work(reshaping, owner, "has a loss of its own")
        if self._added.has_stages(self._settings, given.get("train_dataset")):
            args, self._settings = defaults.for_stages(given, self._settings)
            trl_args = tuple(args if each is given["args"] else each for each in trl_args)
            trl_kwargs |= {"args": args} if "args" in trl_kwargs else {}

        super().__init__(*trl_args, **trl_kwargs)

        compat.check_trainer(self)
        apply_repairs(self, self._settings)
        self._session = GuardSession(self, self._added)
        self.add_callback(self._session)
        for tracker in self._session.trackers:
            self.add_callback(tracker)

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return Findings(self._session.watch.log.findings)

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._session.publisher.verdict

    @property
    def learned(self) -> pandas.DataFrame:
        """The patterns that have spread or vanished in the completions, as in [`Run.learned`]. On the main rank."""
        return as_frame(self._session.publisher.patterns())

    @property
    def ledger(self) -> Ledger | None:
        """The status of each task, when routing keeps one."""
        scheduler = self._session.observer.scheduler
        return scheduler.ledger if scheduler else None

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint to ship, of those that exist. The verdict says why."""
        return self._session.watch.best_checkpoint

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self._session.watch.stopped_by

    def diagnose(self, rows: int | Literal["all"] | None = None, solution_column: str | None = None) -> Diagnosis:
        """Sample some groups, run the checks on them and probe the verifier, with no update.

        Args:
            rows: Also audit this many rows, or `"all"`. The results are stored in `output_dir/guard/audits`.
            solution_column: The column with each row's reference solution, or its bare answer.

        Returns:
            A list of findings that also has `verdict` and `healthy`, and after an audit the table `rows`.
        """
        found = diagnose(DiagnosedTrainer(self, self._added, self._session.observer.has_updated), rows, solution_column)
        self._session.diagnoses.append(found)
        return found

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        rollback: RollbackSignal | None = None
        while True:
            try:
                checkpoint = self._session.prepare(resume_from_checkpoint, rollback)
                output = super().train(checkpoint, *args, **kwargs)
                break
            except RollbackSignal as signal:
                rollback = signal.with_traceback(None)  # Its frames hold the abandoned batch.
                self._session.leave_the_loop()
            except BaseException as error:
                self._session.crashed(error)
                raise
        self._session.checkpointer.refuse_spoiled_weights()
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        with ExitStack() as printers:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    printers.enter_context(patched(callback, on_log=partial(_without_guard_keys, callback.on_log)))
            super().log(logs, start_time)
        if "loss" in logs or "eval_reward" in logs:
            self._session.checkpointer.after_log()

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            keep_off_the_hub(self._run_folder)
        super().init_hf_repo(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not self._settings.group_routing:
            return super().get_train_dataloader()
        # Routing reads the rows itself. The loader only counts the steps, which therefore stay TRL's.
        with patched(
            self, train_dataset=routing.blank_like(self.train_dataset), shuffle_dataset=False, data_collator=list
        ):
            return super().get_train_dataloader()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        # A run killed after its last save would otherwise take one step too many when it resumes.
        if self.state.global_step >= self.state.max_steps > 0 or self._session.checkpointer.stops_after_rollback:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self._settings.group_routing:
            return super().training_step(*args, **kwargs)
        with (
            routing.positions_without_padding(self),
            routing.no_effect_if_empty(self, lambda: self._session.observer.tally.micro_batches),
        ):
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> batches.Batch:
        is_routed = self._settings.group_routing and self.model.training
        with routing.split_by_actual_size(self) if is_routed else nullcontext():
            return super()._prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> batches.Batch:
        if not self.model.training:
            self._session.observer.environments_were_reset()
            batch = super()._generate_and_score_completions(inputs)
            if self.is_in_train:
                self._session.contained.note_evaluation(inputs)
            return batch
        if self._settings.group_routing and self.is_in_train:
            routing.warn_if_changed(inputs[0], type(self).__name__)
        return self._session.contained.generate(inputs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        generate = partial(super()._generate_single_turn, *args, **kwargs)
        return generate() if self._trace is None else self._trace.generate_turn(generate)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        if self._trace is not None and self._trace.skips_this_pass:
            return torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device), None, None
        model = scoring.with_positions(model) if self._settings.score_with_positions else model
        scores = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
        if self._on_logps is not None:
            self._on_logps(scores[0])
        return scores

    def _compute_loss(self, model: Any, inputs: batches.Batch) -> Tensor:
        shaped = ShapedLoss(self, self._settings, inputs)
        loss = shaped.compute(super()._compute_loss, model)
        if batches.ROW in inputs and shaped.logps is not None:
            (self._on_loss or self._session.contained.add_loss)(inputs, shaped)
        return loss

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self._unclipped_norm = super()._get_grad_norm(*args, **kwargs)
        return self._unclipped_norm

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._session.checkpointer.save(
            Path(self._get_output_dir(trial)), partial(super()._save_checkpoint, model, trial)
        )


def _with_trl_parameters(init: Callable[..., None]) -> inspect.Signature:
    own = inspect.signature(init)
    added = {name: item for name, item in own.parameters.items() if item.kind is item.KEYWORD_ONLY}
    return own.replace(parameters=sorted({**_TRL_SIGNATURE.parameters, **added}.values(), key=lambda item: item.kind))


# For `help()`, and for launchers that look at a trainer's signature to choose what to pass.
GuardedGRPOTrainer.__init__.__signature__ = _with_trl_parameters(GuardedGRPOTrainer.__init__)  # type: ignore[attr-defined]


def _without_guard_keys(on_log: Callable[..., Any], *event: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    """They would double the printed line. `log_history` and the trackers still get them."""
    return on_log(*event, logs={key: value for key, value in logs.items() if not key.startswith("guard/")}, **kwargs)


def _require_grpo_config(args: object) -> None:
    if args is not None and not isinstance(args, GRPOConfig):
        raise ValueError(
            f"GuardedGRPOTrainer takes a GRPOConfig or a GuardedGRPOConfig, not {type(args).__name__}. To watch "
            "another trainer, keep it and pass callbacks=[trl_grpo_guard.GuardCallback()]."
        )
