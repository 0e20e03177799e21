"""`GRPOTrainer` with the guard attached. Each override gathers, delegates to TRL and returns."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from datasets import Dataset, IterableDataset
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig, GRPOTrainer

from ...core.checks import Check, CheckFunc
from ...core.decision import Rollback
from ...core.findings import Finding, Findings
from ...core.settings import GuardSettings, RunSettings
from ...core.snapshot import Verdict
from ...engine import batches
from ...engine.checklist import as_checks
from ...objective.steps import StepRewardFunc
from ...reporting.audit_view import Diagnosis
from ...reporting.files import keep_off_the_hub
from ...routing.ledger import Ledger
from ...routing.stages import StageFunc
from ..trackers import trackers_for
from . import mixing, returning, routed, seams
from .diagnosis import Examination
from .extensions import Extensions
from .functions import RewardShaped, as_functions
from .graders import as_graders
from .isolation import swapped
from .loss import ShapedLoss
from .repairs import apply_repairs
from .session import GuardSession
from .shadow import shadow_rows
from .tapped import TappedTrainer

_TRL_SIGNATURE = inspect.signature(GRPOTrainer.__init__)
_BLANK_ROW = {"prompt": ""}


class GuardedGRPOTrainer(TappedTrainer):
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
        mixing.put_guard_first(cls)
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
        seams.check_trl()
        if misplaced := sorted(trl_kwargs.keys() & {item.name for item in fields(GuardSettings)}):
            raise TypeError(f"Set {', '.join(misplaced)} in args=GuardedGRPOConfig(...), and not on the trainer.")
        given = inspect.signature(super().__init__).bind(*trl_args, **trl_kwargs).arguments | trl_kwargs
        _require_grpo_config(given.get("args"))
        self._settings = RunSettings.of(given.get("args"))
        self._extensions = Extensions(
            stage_func,
            as_functions("step_reward_funcs", step_reward_funcs),
            as_graders(shadow_reward_funcs),
            as_functions("behavior_funcs", behavior_funcs),
            as_checks(checks),
            has_dataset=given.get("train_dataset") is not None,
        )
        if shadow_dataset is not None:
            needs_prompt = given.get("environment_factory") is None
            self._extensions.shadow_rows = shadow_rows(shadow_dataset, self._settings.shadow_size, needs_prompt)
        self._extensions.validate(given.get("args"), self._settings, given.get("train_dataset"))
        level = getattr(given.get("args"), "importance_sampling_level", "token")
        reshaping = self._extensions.reshaping_the_loss(self._settings, level)
        if reshaping and (owner := seams.replacement() or mixing.replaced_by(type(self), "_compute_loss")):
            raise mixing.cannot_work(reshaping, owner, "has a loss of its own")

        super().__init__(*trl_args, **trl_kwargs)

        seams.check_trainer(self)
        apply_repairs(self, self._settings)
        self._session = GuardSession(self, self._extensions)
        self._observer = self._session.observer
        self.add_callback(self._session)
        self._trackers = trackers_for(self.args, self._session.contain, self.callback_handler.callbacks)
        for tracker in self._trackers:
            self.add_callback(tracker)

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return Findings(self._session.monitor.log.findings)

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._session.publisher.verdict

    @property
    def ledger(self) -> Ledger | None:
        """The status of each task, when routing keeps one."""
        return self._observer.scheduler.ledger if self._observer.scheduler else None

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self._session.monitor.stopped_by

    def diagnose(self, rows: int | Literal["all"] | None = None, solution_column: str | None = None) -> Diagnosis:
        """Sample some groups, run the checks on them and probe the verifier, with no update.

        Args:
            rows: Also audit this many rows, or `"all"`. The results are stored in `output_dir/guard/audits`.
            solution_column: The column with each row's reference solution, or its bare answer.

        Returns:
            A list of findings that also has `verdict` and `healthy`, and after an audit the table `rows`.
        """
        examination = Examination(self, self._extensions, self._observer.has_updated, rows, solution_column)
        with swapped(self, _observer=examination.observer):
            return examination.run()

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint, rollbacks, then_stop = resume_from_checkpoint, list[Rollback](), False
        while True:
            if self._settings.adaptive_beta:
                self.beta = self.args.beta
            self._session.start_anew(self._observer.has_updated)
            self._session.only_goes_back = then_stop
            try:
                chosen = self._session.resume(checkpoint, rollbacks) if checkpoint else None
                self._observer = self._session.observer
                output = super().train(chosen, *args, **kwargs)
                break
            except returning.GoBack as signal:
                checkpoint, rollbacks, then_stop = signal.rollbacks[-1].checkpoint, signal.rollbacks, signal.then_stop
                self.optimizer.state.clear()  # Or the device would hold two copies of Adam's state while one loads.
                returning.leave_the_loop(self)
            except BaseException as error:
                self._session.crashed(error)
                self._leave_after_a_crash()
                raise
        self._session.refuse_spoiled_weights()
        return output

    def _leave_after_a_crash(self) -> None:
        """So that the trainer can be used again. Nothing here may hide the error."""
        self.is_in_train = False
        for tracker in self._trackers:
            with suppress(Exception):
                tracker.on_train_end(self.args, self.state, self.control)
        with suppress(Exception):
            returning.leave_the_loop(self)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        with ExitStack() as printers:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    printers.enter_context(swapped(callback, on_log=partial(_without_guard_keys, callback.on_log)))
            super().log(logs, start_time)
        if "loss" in logs or "eval_reward" in logs:
            self._session.after_log()

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            keep_off_the_hub(self._run_folder)
        super().init_hf_repo(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not self._settings.group_routing:
            return super().get_train_dataloader()
        # Routing reads the rows itself. The loader only counts the steps, which therefore stay TRL's.
        with swapped(self, train_dataset=_blank_like(self.train_dataset), shuffle_dataset=False, data_collator=list):
            return super().get_train_dataloader()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        # A run killed after its last save would otherwise take one step too many when it resumes.
        if self.state.global_step >= self.state.max_steps > 0 or self._session.only_goes_back:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self._settings.group_routing:
            return super().training_step(*args, **kwargs)
        with (
            routed.positions_without_padding(self),
            routed.no_effect_if_empty(self, lambda: self._observer.tally.micro_batches),
        ):
            return super().training_step(*args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> batches.Batch:
        is_routed = self._settings.group_routing and self.model.training
        with routed.split_by_actual_size(self) if is_routed else nullcontext():
            return super()._prepare_inputs(generation_batch)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> batches.Batch:
        if self.model.training:
            if self._observer.scheduler and self.is_in_train and inputs[0] != _BLANK_ROW:
                warnings.warn(
                    f"group_routing reads train_dataset itself, so what {type(self).__name__} does to the loader's "
                    "rows has no effect. Do it in self.data_collator, or with train_dataset.with_transform.",
                    stacklevel=1,
                )
            return self._session.contained.generate(inputs, super()._generate_and_score_completions)
        self._observer.environments_were_reset()
        return super()._generate_and_score_completions(inputs)

    def _compute_loss(self, model: Any, inputs: batches.Batch) -> torch.Tensor:
        shaped = ShapedLoss(self, self._settings, inputs)
        loss = shaped.compute(super()._compute_loss, model)
        if batches.ROW in inputs and shaped.logps is not None:
            # `diagnose` has an observer of its own, and no run to protect from its errors.
            is_the_runs = self._observer is self._session.observer
            (self._session.contained if is_the_runs else self._observer.tally).add_loss(inputs, shaped)
        return loss

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save = super()._save_checkpoint
        self._session.save(Path(self._get_output_dir(trial)), lambda: save(model, trial))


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


def _blank_rows() -> Iterator[dict[str, str]]:
    return (dict(_BLANK_ROW) for _ in itertools.count())


def _blank_like(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    if isinstance(dataset, IterableDataset):
        return IterableDataset.from_generator(_blank_rows)
    return Dataset.from_dict({"prompt": [""] * len(dataset)})
