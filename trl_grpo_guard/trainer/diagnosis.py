"""What the doctor needs of a trainer: it samples and scores, and leaves the run as it was."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import cycle, islice
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import is_peft_model
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method
from transformers.integrations.fsdp import update_fsdp_plugin_peft

from ..doctor.sampling import NumberedRow
from ..monitor.findings import Finding, make_finding
from ..monitor.records import StepRecord, Update
from ..routing.assembly import Round
from ..routing.batches import rounded_up
from ..stats.totals import Totals
from .arguments import AddedArguments
from .callback import build_monitor
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .loss import StepTally
from .observer import Observer
from .repairs import REFERENCE, Repairs
from .rollouts import without_logging
from .scoring import in_mode, select
from .swap import Swap, TRLScorer
from .trainer_logs import latest_mean


@dataclass(frozen=True)
class SampledBatch:
    rows: list[NumberedRow]  # one for each group, with any copies that fill the batch at the end
    played: Round
    record: StepRecord | None  # what the loss showed
    has_rollout_fields: bool  # whether `rollout_func` gave the rewards more than the row and the completion
    tool_calls: float  # for each rollout
    tool_failures: float


class DiagnosedTrainer:
    """Every rank calls each method in the same order.

    It has a monitor and an observer of its own, so the run's findings, checks and ledger stay as they are.
    """

    def __init__(self, trainer: TRLTrainer, added: AddedArguments, repairs: Repairs, has_updated: bool) -> None:
        self._policy_is_the_reference = not has_updated and repairs.would_mend_the_reference()
        added = replace(added, checks=_copies_of(added.checks, trainer))
        facts = added.describe_run(trainer, trainer._settings)
        self._trainer, self._repairs = trainer, repairs
        self.facts = facts
        self.monitor = build_monitor(facts, added.checks)
        self.ranks = Ranks(trainer.accelerator)
        self._observer = Observer(trainer, facts, added, self.monitor, has_updated, repairs=None)
        unwatched = replace(facts, settings=replace(facts.settings, ratio_audit=False, sampler_correction=None))
        self._plain_policy = replace(self._observer.policy, facts=unwatched, added=replace(added, behavior_funcs=[]))
        self.swap = Swap(trainer, facts, self.ranks)
        self.scorer = TRLScorer(trainer)
        self.shadow = self._observer.shadow
        self.output_dir = trainer._run_folder
        self.seed = trainer.args.seed
        self.step = trainer.state.global_step + 1  # the optimizer step that would come next
        self.groups: int = trainer._groups_per_generation  # over all ranks
        self.group_size: int = trainer.num_generations
        self.dataset: Any = trainer.train_dataset
        self.has_dataset = added.has_dataset  # Otherwise an environment makes the tasks, and the rows are placeholders.
        self.has_environments = bool(trainer.environment_factories)
        self.curriculum = added.curriculum(facts.settings) if facts.has_stages else None
        self.longest_prompt = _longest_prompt(trainer, facts.context_length)
        self.reward_funcs: Sequence[Any] = trainer.reward_funcs
        self.shadow_rows: Sequence[dict[str, Any]] = added.shadow_rows
        self.has_grader = bool(added.shadow_reward_funcs)
        self.shows_progress = not trainer.args.disable_tqdm

    @contextmanager
    def ready(self, dataset_rows: int | None) -> Iterator[None]:
        """A context in which the model can sample and score."""
        trainer = self._trainer
        # Scoring moves the adaptive entropy bonus, and reads a count that only the training loop sets.
        with (
            own_randomness(self.ranks.device, self.seed + trainer._random_stream),
            _ready_to_run(trainer, self._repairs),
            without_logging(trainer, self.groups * self.group_size, {}),
            patched(trainer, entropy_coef=trainer.entropy_coef, _last_world_entropy=trainer._last_world_entropy),
            patched(trainer, _entropy_window_stats=None, current_gradient_accumulation_steps=1),
            patched(trainer.state, max_steps=trainer.state.max_steps or self._planned_steps(dataset_rows)),
            patched(trainer, ref_model=trainer.model if self._policy_is_the_reference else trainer.ref_model),
            in_mode(trainer.model, training=True),
        ):
            trainer._sharing.prove()
            yield

    def same_randomness_after(self) -> AbstractContextManager[None]:
        return own_randomness(self.ranks.device)

    def sample(
        self, batch: Sequence[NumberedRow], position: int, purpose: Literal["rewards", "checks", "loss"]
    ) -> SampledBatch:
        """Sample a group for each row. `position` decides the random stream.

        The batch is for the rewards alone, for the checks too, or also for the loss.
        """
        trainer, ranks = self._trainer, self.ranks
        # The loss needs a full batch, and vLLM's server as many whole groups on every rank.
        groups = self.groups if purpose == "loss" else min(self.groups, rounded_up(len(batch), ranks.count))
        batch = list(islice(cycle(batch), groups))
        repeated = [row for _, row in batch for _ in range(self.group_size)]
        rows = [copy.deepcopy(row) for row in repeated[ranks.my_part(len(repeated))]]
        logged = trainer._metrics["train"]
        logged.clear()
        record = None
        with own_randomness(ranks.device, self.seed + position * ranks.count + trainer._random_stream):
            if purpose == "loss":
                played, record = self._with_the_loss(rows)
            else:
                policy = self._observer.policy if purpose == "checks" else self._plain_policy
                with trainer.accelerator.autocast():  # Training wraps the model in this, but only once it starts.
                    played = policy.roll_out(rows, skip_scoring=True)
                policy.given_prompts.clear()
        has_rollout_fields = any(ranks.objects(bool(played.rollout_fields)))
        calls = latest_mean(logged, "tools/call_frequency", 1) or 0
        failures = calls * (latest_mean(logged, "tools/failure_frequency", 1) or 0)
        return SampledBatch(batch, played, record, has_rollout_fields, calls, failures)

    def count_tokens(self, prompt: Any) -> int:
        return len(self._trainer._tokenize_prompts([prompt])[0][0])

    def planned_groups(self, dataset_rows: int | None) -> int:
        """How many the whole run would sample, or 0 if that is not known."""
        objective = self.facts.objective
        micro_steps = self._planned_steps(dataset_rows) * objective.gradient_accumulation_steps
        return math.ceil(micro_steps / objective.micro_steps_per_batch) * self.groups

    def _planned_steps(self, dataset_rows: int | None) -> int:
        args: Any = self._trainer.args
        if args.max_steps > 0:
            return args.max_steps
        micro_batches = (dataset_rows or 0) // self.groups * args.steps_per_generation * args.num_iterations
        return math.ceil(args.num_train_epochs * math.ceil(micro_batches / args.gradient_accumulation_steps))

    def _planned_update(self) -> Update:
        trainer = self._trainer
        trainable = {id(parameter) for parameter in trainer.model.parameters() if parameter.requires_grad}
        optimized = None
        if trainer.optimizer is not None and not trainer._is_sharded:
            optimized = len(
                trainable & {id(each) for group in trainer.optimizer.param_groups for each in group["params"]}
            )
        return Update(gradient_not_checked="no update was made", trainable=len(trainable), optimized=optimized)

    def hidden_faults(self) -> Iterator[Finding]:
        """Yield the faults of the setup that no rollout shows before an update."""
        trainer, step = self._trainer, self.step
        yield from self.shadow.find_overlap(step)
        yield from self._repairs.as_findings(step, [REFERENCE] if self._policy_is_the_reference else [])
        if trainer.optimizer is None:
            learning_rates = [trainer.args.learning_rate]
        else:
            learning_rates = [group.get("initial_lr", group["lr"]) for group in trainer.optimizer.param_groups]
        if not any(learning_rates):
            yield make_finding("update.no_effect", step, "zero_rate", "before_training")

    def _with_the_loss(self, rows: list[dict[str, Any]]) -> tuple[Round, StepRecord]:
        trainer, observer = self._trainer, self._observer
        with trainer.accelerator.autocast():
            batch = observer.note_generation(observer.assembler.assemble(rows, self.step))
        played = observer.tally.generations[-1].rounds[-1]
        of_the_whole = {key: value for key, value in batch.items() if torch.is_tensor(value) and not value.dim()}
        micro_batches = np.split(np.arange(len(batch["prompt_ids"])), observer.facts.objective.steps_per_generation)
        with patched(trainer, _observer=observer):
            for places in micro_batches:
                trainer.compute_loss(trainer.model, select(batch, places.tolist()) | of_the_whole)
        record, _ = observer.measure(Totals())
        record.update = self._planned_update()
        observer.tally = StepTally()
        played.rollouts.advantages = None  # The later batches have none.
        return played, record


@contextmanager
def _ready_to_run(trainer: TRLTrainer, repairs: Repairs) -> Iterator[None]:
    """DeepSpeed and FSDP place and shard the model only as training starts, which must still work afterwards."""
    if trainer.is_fsdp_enabled and not isinstance(trainer.model, FSDPModule | FullyShardedDataParallel):
        _shard(trainer)
    if not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
        repairs.before_sampling()
        yield
        return
    # The engine that TRL gives a reference model. It has no optimizer, so training must build its own.
    with in_mode(trainer.model, training=False):
        engine: Any = import_module("trl.models.utils").prepare_deepspeed(trainer.model, trainer.accelerator)
    try:
        with patched(trainer, model_wrapped=engine):
            repairs.before_sampling()
            yield
    finally:
        engine.destroy()


def _shard(trainer: TRLTrainer) -> None:
    """For good, as `evaluate()` does before training. `train()` then finds the model prepared."""
    accelerator = trainer.accelerator
    if accelerator.is_fsdp2:
        # An optimizer that was passed in must follow its parameters into the shards.
        if trainer.optimizer is None:
            model = accelerator.prepare(trainer.model)
        else:
            model, trainer.optimizer = accelerator.prepare(trainer.model, trainer.optimizer)
    else:
        if is_peft_model(trainer.model):
            update_fsdp_plugin_peft(trainer.model, accelerator)
        model = accelerator.prepare(trainer.model)
    trainer.model = trainer.model_wrapped = model
    register_fsdp_forward_method(model, "generate")


def _longest_prompt(trainer: TRLTrainer, context: int | None) -> int | None:
    """In tokens, where a longer one would make the sampler raise. Rotary positions go on, however badly."""
    if trainer.rollout_func is not None:
        return None
    if trainer.use_vllm:
        limit = trainer.args.vllm_max_model_length if trainer.args.vllm_mode == "colocate" else None
        return (limit or context or 0) - 1 if limit or context else None
    if context is None or getattr(trainer.model.config.get_text_config(), "rope_parameters", None):
        return None
    room = context - (trainer.args.max_completion_length or 0)
    return room if room > 0 else context - 1


def _copies_of(checks: Sequence[Any], trainer: TRLTrainer) -> list[Any]:
    """So that what a check remembers of a diagnosis is not taken for part of the run."""
    shared = (trainer, trainer.model, trainer.ref_model, trainer.processing_class, trainer.accelerator, trainer.args)
    return [_copy_of(check, {id(each): each for each in shared}) for check in checks]


def _copy_of(value: Any, shared: dict[int, Any], depth: int = 2) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared with the original."""
    with suppress(Exception):
        return copy.deepcopy(value, dict(shared))
    with suppress(Exception):
        if depth and hasattr(value, "__func__"):
            return value.__func__.__get__(_copy_of(value.__self__, shared, depth))
        if depth:
            copied = copy.copy(value)
            vars(copied).update({name: _copy_of(item, shared, depth - 1) for name, item in vars(value).items()})
            return copied
    return value
