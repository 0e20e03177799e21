"""`share_prefixes`: decides whether a run shares, applies that to TRL's passes, and counts what it saves."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ..monitor.errors import attempt
from ..routing.batches import Batch
from . import micro_batches, prefix_proof, scoring
from .compat import TRLTrainer, patched
from .distributed import Ranks, own_randomness
from .prefix_tree import PrefixTree, tree_attention
from .shared_model import SharedModel, Work

T = TypeVar("T")
_PASSES_WITH_BACKWARD = 3  # A backward pass takes about twice as long as a forward pass.


class PrefixSharing:
    """Nothing is shared until `prove` has been called.

    Attributes:
        is_proved: Whether it has been, whatever came out.
        passed_its_trials: On all ranks, and on real rows too.
        why_not: Why all ranks take the plain pass.
    """

    def __init__(self, trainer: TRLTrainer, on_failure: Callable[[str], None]) -> None:
        self._on_failure = on_failure
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self._is_asked = trainer._settings.share_prefixes
        self._models: list[SharedModel] = []  # the policy and then the reference, where they share
        self._policy: SharedModel | None = None  # where it gives a row the same scores in any batch
        self._in_training = self._awaits_real_rows = False
        self.is_proved = self.passed_its_trials = False
        self.why_not: str | None = None
        self._work, self._rows, self._rows_skipped = Work(), 0, 0

    def prove(self) -> None:
        """Every rank calls this, once the model is ready to run, and again whenever a repair has changed it."""
        self._models, self._policy, self.is_proved = [], None, True
        self._awaits_real_rows = self.passed_its_trials = False
        if not self._is_asked:
            return
        trainer = self._trainer
        self.why_not = prefix_proof.reason_not_to_try(trainer)
        if self.why_not:
            return
        models = [model for model in (trainer.model, trainer.ref_model) if model is not None]
        with own_randomness(self._ranks.device), scoring.in_mode(trainer.model, training=True):
            self.why_not = self._on_any_rank(partial(prefix_proof.randomness, trainer))
            if self.why_not:
                return
            for model in models:
                self.why_not = self.why_not or self._on_any_rank(partial(prefix_proof.difference, trainer, model))
        shared = [
            SharedModel(trainer.accelerator.unwrap_model(model), self._work, self._contain_pass) for model in models
        ]
        self._policy, self._models = shared[0], [] if self.why_not else shared
        self._awaits_real_rows = not self.why_not

    def _prove_on_real_rows(self, buffered: list[Batch]) -> None:
        """Before the first loss. What was scored for it so far is scored again if the passes differ."""
        models, self._models, self._awaits_real_rows = self._models, [], False
        with own_randomness(self._ranks.device):
            reason = self._on_any_rank(partial(prefix_proof.difference_on_real_rows, self._trainer, buffered[0]))
            if reason:
                self.why_not = reason
                scoring.score_again(self._trainer, buffered)
            else:
                self._models, self.passed_its_trials = models, True

    def _on_any_rank(self, find_reason: Callable[[], str | None]) -> str | None:
        reason = error = None
        try:
            reason = find_reason()
        except Exception as raised:  # A model that was not written for one packed row can raise almost anything.
            first_line = str(raised).partition("\n")[0]
            error = f"a trial raised {type(raised).__name__}: {first_line:.120}"
        reasons, error = self._ranks.meet_after((reason, error))
        return error or next(filter(None, reasons), None)

    def _contain(self, action: Callable[[], T]) -> T | None:
        """After an error that no trial showed, this rank takes the plain pass for good."""
        result, error = attempt(action, torch.OutOfMemoryError)
        if error:
            for model in self._models:
                model.is_paused = True
            self._models, self._policy, self.why_not = [], None, "a shared pass failed"
            self._on_failure(error)
        return result

    def _contain_pass(self, run: Callable[[], T]) -> T | None:
        """One rank of a sharded model cannot start a pass again while the others go on."""
        return run() if self._ranks.share_the_model else self._contain(run)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around `train()`. Activation checkpointing runs the layers again after the scorer has returned."""
        self._work.computed = self._work.plain = self._rows = self._rows_skipped = 0
        with tree_attention() if self._is_asked else nullcontext(), patched(self, _in_training=True):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For passes that must not depend on it."""
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(patched(model, is_paused=True))
            yield

    @contextmanager
    def generating(self) -> Iterator[None]:
        """`generate` compiles the model for a static cache, and would do so again for each wrapper."""
        config = getattr(self._trainer, "generation_config", None)
        is_dynamic = getattr(config, "cache_implementation", None) in (None, "dynamic")
        with self._models[0].sharing() if self._models and is_dynamic else nullcontext():
            yield

    def score(self, score: Callable[..., Any], args: Any, kwargs: Any, without_kl: Batch | None) -> tuple[Any, ...]:
        """Call TRL's scorer. `without_kl` is the micro-batch, where this is the pass of a loss with no KL term."""
        with ExitStack() as stack:
            if self._in_training or not torch.is_grad_enabled():
                for model in self._models:
                    stack.enter_context(model.sharing())
            is_trained = None
            if without_kl and torch.is_grad_enabled():
                is_trained = self._contain(partial(self._rows_to_train, without_kl))
            if is_trained is None:
                return tuple(score(*args, **kwargs))
            self._rows_skipped += int((~is_trained).sum())
            call = inspect.signature(score).bind(*args, **kwargs).arguments
            return micro_batches.score_in_two_passes(score, call, is_trained, self._trainer.model)

    def _rows_to_train(self, batch: Batch) -> np.ndarray | None:
        """`None` where one pass is needed or cheaper. Two passes each compute what their rows have in common."""
        self._rows += len(batch["prompt_ids"])
        # A sharded model needs as many passes on every rank, and each would gather the weights again.
        if self._policy is None or self._ranks.share_the_model or self._trainer.is_fsdp_enabled:
            return None
        shape = len(batch["prompt_ids"]), batch["prompt_ids"].size(1) + batch["completion_ids"].size(1)
        if not self._policy.is_worth(_PASSES_WITH_BACKWARD * shape[0] * shape[1], 0, passes=1):
            return None
        if not (micro_batches.has_only_text(batch) and micro_batches.has_only_trls_policy_terms(self._trainer)):
            return None
        is_trained = micro_batches.rows_with_advantage(batch)
        if is_trained.all():
            return None
        ids, is_real = micro_batches.text_of(batch)
        in_one = _PASSES_WITH_BACKWARD * self._positions(ids, is_real)
        in_two = _PASSES_WITH_BACKWARD * self._positions(ids[is_trained], is_real[is_trained])
        in_two += self._positions(ids[~is_trained], is_real[~is_trained])
        return is_trained if self._policy.is_worth(in_one, in_two, passes=1) else None

    def take_generation(self, buffered: list[Batch]) -> None:
        """Every rank calls this with each generation's micro-batches, which it may regroup in place."""
        if self._awaits_real_rows:
            self._prove_on_real_rows(buffered)
        if self._models and not self._models[0].rope_follows_the_width:
            as_trl_trims = sum(batch["completion_ids"].numel() for batch in buffered)
            self._contain(partial(micro_batches.regroup, self._trainer, buffered, self._positions))
            more_padding = sum(batch["completion_ids"].numel() for batch in buffered) - as_trl_trims
            self._work.plain -= more_padding * self._trainer.args.num_iterations  # That is no saving.

    def _positions(self, ids: np.ndarray, is_real: np.ndarray) -> int:
        """How many a pass over these rows would compute."""
        if not self._models or not len(ids):
            return ids.size
        tree = PrefixTree(ids, is_real)
        return tree.size if self._models[0].is_worth(ids.size, tree.size, len(tree.branch_sizes)) else ids.size

    def describe(self) -> str:
        """What was saved since `train()` was called, or why nothing was."""
        if not self._is_asked:
            return ""
        work = self._work
        if work.computed < work.plain and not self.why_not:
            said = (
                f"Shared prefixes left out {1 - work.computed / work.plain:.0%} of the positions in scoring and prefill"
            )
        else:
            usual = (
                "the rows hold images or other inputs" if work.had_more_than_text else "that would have saved little"
            )
            said = f"Prefixes are not shared, as {self.why_not or usual}"
        if self._rows_skipped:
            said += f"; {self._rows_skipped / self._rows:.0%} of the rollouts needed no backward pass"
        return f"{said}."
