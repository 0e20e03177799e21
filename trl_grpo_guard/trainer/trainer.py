"""`GRPOTrainer` with the guard attached. Under "One step", a training step reads from top to bottom."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas
import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from trl import GRPOTrainer

from ..checks.base import Check, CheckFunc
from ..doctor.diagnosis import diagnose
from ..learned.table import as_frame
from ..monitor.checklist import as_checks
from ..monitor.decisions import Decision
from ..monitor.errors import attempt
from ..monitor.feed import LogFeed
from ..monitor.findings import Finding, Findings
from ..monitor.records import Logged, numbers_in, with_plain_evaluation_keys
from ..monitor.snapshot import Verdict
from ..objective.advantages import StepRewardFunc
from ..report.audit import Diagnosis
from ..report.files import keep_off_the_hub
from ..routing.batches import ROW, SOLUTION_WEIGHT, Batch
from ..routing.ledger import Ledger
from ..routing.stages import StageFunc
from ..settings import RunSettings
from . import compat, routing, solutions
from .arguments import AddedArguments, refuse_misplaced_settings, require_grpo_config, with_chosen_defaults
from .compat import TRLTrainer, patched
from .diagnosis import DiagnosedTrainer
from .distributed import Ranks, tensor_parallel_size
from .loss import ShapedLoss
from .prefixes import PrefixSharing
from .repairs import Repairs
from .rewards import RewardShaped, as_functions, as_graders
from .rollouts import Trace, validated
from .session import LogsOnlySession, Session
from .shadow import shadow_rows
from .trainer_logs import log_step
from .updates import set_peak_rate

_TRL_SIGNATURE = inspect.signature(GRPOTrainer.__init__)


class GuardedGRPOTrainer(TRLTrainer):
    """A drop-in [`trl.GRPOTrainer`] that audits the run. With the defaults, a run with no fault gets TRL's gradient.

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
        refuse_misplaced_settings(trl_kwargs)
        given = inspect.signature(super().__init__).bind(*trl_args, **trl_kwargs).arguments | trl_kwargs
        args = given.get("args")
        require_grpo_config(args)
        added = AddedArguments(
            stage_func,
            as_functions("step_reward_funcs", step_reward_funcs),
            as_graders(shadow_reward_funcs),
            as_functions("behavior_funcs", behavior_funcs),
            as_checks(checks),
            has_dataset=given.get("train_dataset") is not None,
        )
        settings = RunSettings.of(args)
        if shadow_dataset is not None:
            needs_prompt = given.get("environment_factory") is None
            added.shadow_rows = shadow_rows(shadow_dataset, settings.shadow_size, needs_prompt)
        added.validate(args, settings, given.get("train_dataset"))
        self._missing_parts = compat.missing_parts()
        added.refuse_without(self._missing_parts, type(self), args)

        args, self._settings = with_chosen_defaults(given, added)
        if "args" in trl_kwargs:
            trl_kwargs["args"] = args
        elif args is not None:
            trl_args = tuple(args if each is given["args"] else each for each in trl_args)
        super().__init__(*trl_args, **trl_kwargs)

        if tensor_parallel_size(self.accelerator) > 1:
            added.refuse_under_tensor_parallelism(self._settings)
        self._added = added
        self._builds_the_batch = bool(added.building_the_batch(self._settings))
        self._reshaping = added.reshaping_the_loss(args)
        self._trace: Trace | None = None  # while TRL generates and scores a round for the guard
        self._shaped_loss: ShapedLoss | None = None  # while TRL computes a loss
        self._while_splitting = ExitStack()
        self._solutions: Batch | None = None  # from when a batch is built until they are taught
        self._repairs = Repairs(self, adds_the_adapter=given.get("peft_config") is not None)
        self._sharing = PrefixSharing(self, self._sharing_failed)
        self._guard = self._attach()
        self.add_callback(self._guard)

    def _attach(self) -> Session | LogsOnlySession:
        """Wrap TRL's methods, or where that cannot be done, watch the run as `GuardCallback` does."""
        missing, session = self._missing_parts, None
        if compat.ROLLOUTS not in missing:
            session, error = attempt(lambda: Session(self, self._added, self._repairs))
            if error:
                missing[compat.ROLLOUTS] = f"it could not read this trainer ({error.strip().splitlines()[-1]:.200})"
                self._added.refuse_without(missing, type(self), self.args)
        if session is None:
            return LogsOnlySession(self, self._added, self._repairs)
        self._session = session

        # An override here would lie beneath that of a subclass. It would miss what the subclass changes, and be skipped
        # by one that calls no `super()`. So each of these goes around whichever method the class has.
        wrappers: dict[str, tuple[str, Callable[..., Any]]] = {
            "_generate": (compat.ROLLOUTS, self._note_completions),
            "_generate_single_turn": (compat.SAMPLER, self._note_sampler),
            "_calculate_rewards": (compat.ROLLOUTS, self._note_rewards),
            "save_model": (compat.ROLLOUTS, session.save_and_compare),
            "compute_loss": (compat.LOSS, self._shape_loss),
            "_get_per_token_logps_and_entropies": (compat.LOSS, self._note_log_probs),
        }
        for name, (part, wrapper) in wrappers.items():
            if part not in missing:
                setattr(self, name, partial(wrapper, getattr(self, name)))
        self._generate_and_score = self._generate_and_score_completions  # Routing calls it more than once.
        self._generate_and_score_completions = self._build_batch  # type: ignore[method-assign]
        events = _Events(
            on_step_begin=self._begin_step,
            on_pre_optimizer_step=self._before_update,
            on_optimizer_step=self._after_update,
            on_step_end=self._end_step,
            on_log=self._judge_log,
        )
        self.add_callback(events)
        return session

    @property
    def _is_attached(self) -> bool:
        """Only then is there a `_session`."""
        return compat.ROLLOUTS not in self._missing_parts

    @property
    def findings(self) -> Findings:
        """All that the run has found, oldest first."""
        return self._guard.monitor.findings

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._guard.publisher.verdict

    @property
    def learned(self) -> pandas.DataFrame:
        """The patterns that have spread or vanished in the completions, as in [`Run.learned`]. On the main rank."""
        return as_frame(self._guard.publisher.patterns())

    @property
    def ledger(self) -> Ledger | None:
        """The status of each task, when routing keeps one."""
        scheduler = self._observer.scheduler if self._is_attached else None
        return scheduler.ledger if scheduler else None

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint to ship, of those that exist. The verdict says why."""
        return self._guard.monitor.best_checkpoint

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self._guard.monitor.stopped_by

    def diagnose(self, rows: int | Literal["all"] | None = None, solution_column: str | None = None) -> Diagnosis:
        """Sample some groups, run the checks on them and probe the verifier, with no update.

        Args:
            rows: Also audit this many rows, or `"all"`. The results are stored in `output_dir/guard/audits`.
            solution_column: The column with each row's reference solution, or its bare answer. By default, that
                of the config.

        Returns:
            A list of findings that also has `verdict` and `healthy`, and after an audit the table `rows`.
        """
        for part in (compat.ROLLOUTS, compat.LOSS, compat.EXTRA_ROLLOUTS):
            if part in self._missing_parts:
                raise compat.cannot_work(["diagnose()"], self._missing_parts[part])
        if tensor_parallel_size(self.accelerator) > 1:
            raise compat.cannot_work(["diagnose()"], "the ranks of a tensor parallel group all need the same rows")
        if solution_column is None:
            solution_column = self._settings.solution_column
        found = diagnose(
            DiagnosedTrainer(self, self._added, self._repairs, self._observer.has_updated), rows, solution_column
        )
        self._session.diagnoses.append(found)
        return found

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        train = super().train
        is_a_search = any(args[:1]) or kwargs.get("trial") is not None
        if is_a_search and resume_from_checkpoint is None:  # Each trial starts anew, whatever the config says.
            resume_from_checkpoint = False
        with self._sharing.training():
            return self._guard.run(lambda checkpoint: train(checkpoint, *args, **kwargs), resume_from_checkpoint)

    # One step. TRL and transformers call these methods as `_attach` has set them.
    # 1: Choose the rows, let TRL generate and reward, and route the groups.

    def _begin_step(self, *_: Any, **__: Any) -> None:
        self._session.step_begins()
        self._observer.step_begins()

    def _build_batch(self, inputs: list[dict[str, Any]]) -> Batch:
        if not self.model.training:
            return self._evaluation_batch(inputs)
        if self._builds_the_batch:  # with routing, step rewards, a sampler correction or the KL in the reward
            return self._assembled_batch(inputs)
        return self._plain_batch(inputs)

    def _plain_batch(self, inputs: list[dict[str, Any]]) -> Batch:
        """The default: TRL's own batch, which the guard only watches."""
        trace = self._observer.new_trace()
        if trace is None:  # The watching has failed.
            return self._generate_and_score(inputs)
        batch = self._roll_out(inputs, trace)
        return self._observer.note_plain_batch(batch, trace) or batch

    def _assembled_batch(self, inputs: list[dict[str, Any]]) -> Batch:
        """TRL's own batch could not stand in for this one, so an error here ends the run."""
        observer, is_routed, step = self._observer, self._settings.group_routing, self.state.global_step + 1
        if is_routed and self.is_in_train:
            routing.warn_if_changed(inputs[0], type(self).__name__)
        batch = observer.teacher.without_sampling(step) if observer.teacher else None
        if batch is None:
            generation = observer.assembler.assemble(inputs, step)  # It calls `_roll_out`, and again for each refill.
            observer.note_assembled_batch(generation)
            self._solutions, generation.solutions = generation.solutions, None
            batch = generation.batch
        if is_routed:
            self._while_splitting.enter_context(routing.micro_batches_of(self, batch))
        return batch

    def _evaluation_batch(self, inputs: list[dict[str, Any]]) -> Batch:
        if not self._sharing.is_proved:  # `evaluate()` was called before `train()`.
            self._sharing.prove()
        batch = self._generate_and_score(inputs)
        self._observer.note_evaluation(inputs)
        return batch

    def _roll_out(self, rows: list[dict[str, Any]], trace: Trace) -> Batch:
        """Have TRL generate and score this rank's rows. The next three methods note in `trace` what passes."""
        with patched(self, _trace=trace, rollout_func=validated(self.rollout_func)):
            return self._generate_and_score(rows)

    def _note_sampler(self, generate_turn: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        by_trl = partial(generate_turn, *args, **kwargs)
        return self._trace.record_turn(by_trl) if self._trace else by_trl()

    def _note_completions(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        by_trl = partial(generate, *args, **kwargs)
        with self._sharing.generating():
            return self._trace.note_completions(by_trl) if self._trace else by_trl()

    def _note_rewards(self, calculate: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._trace is None:
            return calculate(*args, **kwargs)
        return self._trace.score_rewards(self, partial(calculate, *args, **kwargs), [*args, *kwargs.values()][:4])

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Batch:
        earlier = getattr(self, "_buffered_inputs", None)
        with self._while_splitting:  # TRL has the batch built, and splits it into micro-batches.
            inputs = super()._prepare_inputs(*args, **kwargs)
        buffered = getattr(self, "_buffered_inputs", None)
        if buffered and buffered is not earlier:
            self._sharing.take_generation(buffered)
        if self._solutions is not None:  # of the groups that had no success
            taught, self._solutions = self._solutions, None
            solutions.accumulate_gradient(self, self._observer, taught)
        return inputs

    # 2: Let TRL compute its loss, once for each micro-batch.

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self._settings.group_routing:
            return super().training_step(*args, **kwargs)
        with (
            routing.positions_without_padding(self),
            routing.no_effect_if_empty(self, lambda: self._observer.tally.micro_batches),
        ):
            return super().training_step(*args, **kwargs)

    def _shape_loss(self, compute_loss: Callable[..., Any], model: Any, inputs: Batch, *args: Any, **kw: Any) -> Any:
        if SOLUTION_WEIGHT in inputs:
            return solutions.solution_loss(self, self._observer, model, inputs)
        shaped = ShapedLoss(self, self._settings, inputs)
        with (
            patched(self, _shaped_loss=shaped, importance_sampling_level=shaped.level, beta=shaped.beta),
            self._observer.watch_logits(inputs) or nullcontext(),
        ):
            loss = compute_loss(model, shaped.inputs, *args, **kw)
        if self._reshaping and not shaped.took_effect:
            raise compat.cannot_work(self._reshaping, "this trainer's loss is not computed as TRL's is")
        if ROW in inputs and shaped.logps is not None:
            self._observer.tally.micro_batches.append(inputs)  # Routing needs them, even once the observer has failed.
            self._observer.note_loss(inputs, shaped)
        return loss

    def _note_log_probs(self, score: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Every pass through the policy or the reference comes this way, also those outside of the loss."""
        if self._trace is not None and self._trace.skips_this_pass:
            _, input_ids, _, completion_width = [*args, *kwargs.values()][:4]
            return torch.zeros(len(input_ids), completion_width, device=input_ids.device), None, None
        shaped = self._shaped_loss
        scores = self._sharing.score(score, args, kwargs, shaped.inputs if shaped and not shaped.beta else None)
        if shaped is not None:
            shaped.take_log_probs(scores[0])
        return scores

    def _sharing_failed(self, error: str) -> None:
        self._guard.monitor.part_failed("sharing prefixes", error, self.state.global_step + 1, on_all_ranks=False)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self._unclipped_norm = super()._get_grad_norm(*args, **kwargs)
        return self._unclipped_norm

    # 3: Make one record of the step.

    def _before_update(self, *_: Any, **__: Any) -> None:
        """The weights are still those that sampled, so a gap can be explained, and a bad update can be skipped."""
        self._observer.before_update()
        self._session.update_begins()

    def _after_update(self, *_: Any, **__: Any) -> None:
        self._observer.after_update()

    # 4: Hand the record to `Monitor`, carry out its decision, and report.

    def _end_step(self, *_: Any, **__: Any) -> None:
        session, monitor = self._session, self._session.monitor
        record = self._observer.finish_record(self.control.should_training_stop)
        if record is not None:
            decision = monitor.contain("judging a step", partial(monitor.observe, record), on_all_ranks=True)
            self._carry_out(decision or Decision())
            monitor.contain("logging its metrics", partial(log_step, self, record, monitor.log.findings))
        else:  # The observer has failed, so the logs are judged in place of records, as by `GuardCallback`.
            session.log_feed = session.log_feed or LogFeed(monitor, monitor.history.step, self._carry_out)
            monitor.history.step = self.state.global_step
            self._observer.tally.micro_batches.clear()
        session.publisher.step_ended(self.control.should_log, record.rollouts if record else None)
        session.step_ended()

    def _carry_out(self, decision: Decision) -> None:
        if decision.beta is not None:
            self.beta = decision.beta
        if decision.learning_rate is not None:
            set_peak_rate(self, decision.learning_rate)
        self._session.checkpointer.carry_out(decision, self.control)

    # 5: Let transformers log, evaluate and save. A stop or a rollback follows.

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._is_attached:
            self._session.checkpointer.after_step()

    def log(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as printers:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    printers.enter_context(patched(callback, on_log=partial(_without_guard_keys, callback.on_log)))
            super().log(*args, **kwargs)

    def _judge_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        session, step = self._session, self.state.global_step

        def judge() -> None:
            row = with_plain_evaluation_keys(logs)
            if session.log_feed and "loss" in logs:
                of_the_first_rank = Ranks(self.accelerator).objects(logs)[0]
                session.log_feed.take(step, numbers_in(of_the_first_rank), self.control.should_training_stop)
            elif row.get("eval_reward") is not None:
                group_size = self.num_generations_eval or 1
                slices = {} if session.log_feed else self._observer.policy.slices.take_evaluation(group_size)
                self._carry_out(session.monitor.evaluated(step, Logged.from_row(numbers_in(row), 0), slices=slices))

        if self.is_in_train:
            session.publisher.logged(step, logs)
            session.monitor.contain("judging the logs", judge, on_all_ranks=True)
            session.publisher.announce()

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        """Under `save_strategy="best"`, transformers saves only if this is true. A stop's save must still be made."""
        is_best = super()._determine_best_metric(*args, **kwargs)
        return is_best or (self.stopped_by is not None and self.control.should_save)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        save = partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        if self._is_attached:
            self._session.checkpointer.save(Path(self._get_output_dir(trial)), save)
        else:
            save()

    # Around the loop.

    def get_train_dataloader(self) -> Any:
        if not self._settings.group_routing:
            return super().get_train_dataloader()
        # Routing reads the rows itself. The loader only counts the steps, which therefore stay TRL's.
        blank = routing.blank_like(self.train_dataset)
        with patched(self, train_dataset=blank, shuffle_dataset=False, data_collator=list):
            return super().get_train_dataloader()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        # A run killed after its last save would otherwise take one step too many when it resumes.
        is_over = self.state.global_step >= self.state.max_steps > 0
        if is_over or (self._is_attached and self._session.checkpointer.stops_after_rollback):
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._is_attached:
            return super().save_model(output_dir, *args, **kwargs)
        save = partial(super().save_model, self._session.model_folder(output_dir), *args, **kwargs)
        self._session.checkpointer.with_room(save, with_optimizer=False)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            keep_off_the_hub(self._run_folder)
        super().init_hf_repo(*args, **kwargs)


class _Events(TrainerCallback):
    """Calls the given functions at these events, for which transformers has no method to override."""

    def __init__(self, **handlers: Callable[..., None]) -> None:
        vars(self).update(handlers)


def _with_trl_parameters(init: Callable[..., None]) -> inspect.Signature:
    own = inspect.signature(init)
    added = {name: item for name, item in own.parameters.items() if item.kind is item.KEYWORD_ONLY}
    return own.replace(parameters=sorted({**_TRL_SIGNATURE.parameters, **added}.values(), key=lambda item: item.kind))


# For `help()`, and for launchers that look at a trainer's signature to choose what to pass.
GuardedGRPOTrainer.__init__.__signature__ = _with_trl_parameters(GuardedGRPOTrainer.__init__)  # type: ignore[attr-defined]


def _without_guard_keys(on_log: Callable[..., Any], *event: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    """They would double the printed line. `log_history` and the trackers still get them."""
    return on_log(*event, logs={key: value for key, value in logs.items() if not key.startswith("guard/")}, **kwargs)
