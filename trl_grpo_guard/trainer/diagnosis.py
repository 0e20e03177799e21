"""The trainer, as the doctor's `Trainer`."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, register_fsdp_forward_method
from transformers.integrations.fsdp import update_fsdp_plugin_peft

from ..doctor.sampling import Purpose, SampledBatch
from ..monitor.findings import Finding, make_finding
from ..monitor.records import StepRecord, SwapResult, Update
from ..routing import batches
from ..routing.assembly import Round
from ..routing.batches import Batch
from ..stats.totals import Totals
from .arguments import AddedArguments
from .callback import build_monitor
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .loss import ShapedLoss, StepTally
from .observer import Observer
from .repairs import REFERENCE, Repairs
from .rollouts import without_logging
from .scoring import in_mode, select
from .swap import Swap, TRLScorer
from .trainer_logs import latest_mean


class DiagnosedTrainer:
    """It has a watch and an observer of its own, so the run's findings, checks and ledger stay as they are."""

    def __init__(self, trainer: TRLTrainer, added: AddedArguments, repairs: Repairs, has_updated: bool) -> None:
        self._policy_is_the_reference = not has_updated and repairs.would_mend_the_reference()
        added = replace(added, checks=_copies_of(added.checks, trainer))
        facts = added.describe_run(trainer, trainer._settings)
        self._trainer, self._repairs = trainer, repairs
        self.watch = build_monitor(facts, added.checks)
        self.ranks: batches.Ranks = Ranks(trainer.accelerator)
        self._observer = Observer(trainer, facts, added, self.watch, has_updated, repairs=None)
        unwatched = replace(facts, settings=replace(facts.settings, ratio_audit=False, sampler_correction=None))
        self._plain_policy = replace(self._observer.policy, facts=unwatched, added=replace(added, behavior_funcs=[]))
        self._swap = Swap(trainer, facts, Ranks(trainer.accelerator))
        self.output_dir = trainer._run_folder
        self.seed = trainer.args.seed
        self.random_stream = trainer._random_stream
        self.step = trainer.state.global_step + 1
        self.groups = trainer._groups_per_generation
        self.dataset: Any = trainer.train_dataset
        self.has_dataset = added.has_dataset
        self.has_environments = bool(trainer.environment_factories)
        self.curriculum = added.curriculum(facts.settings) if facts.has_stages else None
        self.longest_prompt = _longest_prompt(trainer, facts.context_length)
        self.reward_funcs: Sequence[Any] = trainer.reward_funcs
        self.shadow_rows: Sequence[dict[str, Any]] = added.shadow_rows
        self.has_grader = bool(added.shadow_reward_funcs)
        self.shows_progress = not trainer.args.disable_tqdm

    @contextmanager
    def ready(self, planned_steps: int | None) -> Iterator[None]:
        trainer = self._trainer
        # Scoring moves the adaptive entropy bonus, and reads a count that only the training loop sets.
        with (
            _ready_to_run(trainer, self._repairs),
            without_logging(trainer, self.groups * trainer.num_generations, {}),
            patched(trainer, entropy_coef=trainer.entropy_coef, _last_world_entropy=trainer._last_world_entropy),
            patched(trainer, _entropy_window_stats=None, current_gradient_accumulation_steps=1),
            patched(trainer.state, max_steps=trainer.state.max_steps or planned_steps or 0),
            patched(trainer, ref_model=trainer.model if self._policy_is_the_reference else trainer.ref_model),
            in_mode(trainer.model, training=True),
        ):
            trainer._sharing.prove()
            yield

    def seeded(self, seed: int | None = None) -> AbstractContextManager[None]:
        return own_randomness(self.ranks.device, seed)

    def sample(self, rows: list[dict[str, Any]], purpose: Purpose) -> SampledBatch:
        trainer = self._trainer
        logged = trainer._metrics["train"]
        logged.clear()
        record = None
        if purpose == "loss":
            played, record = self._with_the_loss(rows)
        else:
            policy = self._observer.policy if purpose == "checks" else self._plain_policy
            with trainer.accelerator.autocast():  # Training wraps the model in this, but only once it starts.
                played = policy.roll_out(rows, skip_scoring=True)
            policy.given_prompts.clear()
        self._swap.keep(played)
        calls, failures = (latest_mean(logged, f"tools/{key}_frequency", 1) or 0 for key in ("call", "failure"))
        return SampledBatch(played.rollouts, played.arguments, record, calls, failures)

    def swap(self) -> SwapResult | None:
        return self._swap.run()

    def grade(self, arguments: dict[str, Any]) -> np.ndarray:
        return self._observer.shadow.grade(arguments)

    def new_scorer(self) -> TRLScorer:
        return TRLScorer(self._trainer)

    def count_tokens(self, prompt: Any) -> int:
        return len(self._trainer._tokenize_prompts([prompt])[0][0])

    def planned_steps(self, rows: int | None) -> int | None:
        args: Any = self._trainer.args
        if args.max_steps > 0:
            return args.max_steps
        if rows is None:
            return None
        micro_batches = rows // self.groups * args.steps_per_generation * args.num_iterations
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
        trainer, step = self._trainer, self.step
        yield from self._observer.shadow.find_overlap(step)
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
            batch = observer.note_generation(observer.assemble(rows))
        played = observer.tally.generations[-1].rounds[-1]
        of_the_whole = {key: value for key, value in batch.items() if torch.is_tensor(value) and not value.dim()}
        micro_batches = np.split(np.arange(len(batch["prompt_ids"])), observer.facts.objective.steps_per_generation)

        def add_loss(inputs: Batch, loss: ShapedLoss) -> None:
            observer.tally.micro_batches.append(inputs)
            observer.tally.add_loss(inputs, loss)

        with patched(trainer, _on_loss=add_loss):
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
    """vLLM and learned positions end with an error. Rotary positions go on, however badly."""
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
