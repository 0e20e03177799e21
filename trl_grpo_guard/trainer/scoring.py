"""Log-probs of a batch under the policy or the reference, through TRL's own forward pass."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import pad
from trl import GRPOTrainer

from ..monitor.monitor import Monitor
from ..ratio.rounding import BF16_ROUNDING
from ..routing import batches
from ..routing.batches import CANDIDATES, TRAINER_LOGPS, Batch
from .compat import TRLTrainer, helper, images_by_row, images_joined
from .distributed import Ranks, own_randomness

_FEWEST_ROWS, _MOST_ROWS, _STEPS = 4, 8, 16
_INTACT = 0.5  # of their probability
_DRIFT_PER_TOKEN = 0.005  # Ordinary updates and rounding move a long completion's log-prob by this much.
_LARGE_SHIFT, _LARGE_LOG_SHIFT = 0.25, 2.0  # They move no single token's probability, or its log, by this much.
_MOST_KEPT_CANDIDATES = 2**19  # for each step
_CUT_OFF_MASS = 0.25  # Without vLLM's candidate sets, a token's log-prob may be lower by this much.


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """No gradients, and every module's mode put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
            # FSDP2 keeps the root gathered after a forward pass, and would not see the next update of its shards.
            if isinstance(module, FSDPModule):
                module.reshard()


def draws_random_numbers(run_the_model: Callable[[], object], device: torch.device) -> bool:
    """This shows dropout also where a fresh adapter still adds nothing."""

    def draws_after(action: Callable[[], object]) -> list[float]:
        with own_randomness(device, seed=0):
            action()
            return torch.rand(4, device=device).tolist() + torch.rand(4).tolist()

    return draws_after(run_the_model) != draws_after(lambda: None)


@functools.cache
def _scoring_parameters() -> frozenset[str]:
    score = getattr(GRPOTrainer, "_get_per_token_logps_and_entropies", None)
    return frozenset(inspect.signature(score).parameters if score else ())


def extra_inputs(batch: Batch) -> Batch:
    """Images, token types and vLLM's candidate sets."""
    return {key: value for key, value in batch.items() if key in _scoring_parameters()}


def select(batch: Batch, rows: Sequence[int]) -> Batch:
    """Some rows, with their images. What describes the whole batch is dropped."""
    index = torch.tensor(rows, dtype=torch.long)
    chosen = {
        key: [value[row] for row in rows] if isinstance(value, list) else value[index]
        for key, value in images_by_row(batch).items()
        if isinstance(value, list) or value.dim()
    }
    candidates = chosen.get(CANDIDATES, [None])
    if all(each is not None for each in candidates):
        tokens, size = batch["completion_ids"].size(1), max(each.size(1) for each in candidates)
        padded = [pad(each, (0, size - each.size(1), 0, tokens - len(each)), value=-1) for each in candidates]
        chosen["sampling_mask"] = torch.stack(padded).long()
    chosen.pop(CANDIDATES, None)
    return images_joined(chosen)


@torch.no_grad()
def score(trainer: TRLTrainer, batch: Batch, model: Callable[..., Any] | None = None) -> Tensor:
    return log_probs(trainer, batch, model)


def log_probs(trainer: TRLTrainer, batch: Batch, model: Callable[..., Any] | None = None) -> Tensor:
    return trainer._get_per_token_logps_and_entropies(
        trainer.model if model is None else model,
        torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1),
        torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1),
        batch["completion_ids"].size(1),
        batch_size=trainer.args.per_device_train_batch_size,
        **extra_inputs(batch),
    )[0]


def score_reference(trainer: TRLTrainer, batch: Batch) -> Tensor:
    if trainer.ref_model is not None:
        return score(trainer, batch, trainer.ref_model)
    adapted = trainer.accelerator.unwrap_model(trainer.model)
    with helper("use_adapter")(adapted, "ref" if "ref" in adapted.peft_config else None):
        return score(trainer, batch)


def score_again(trainer: TRLTrainer, micro_batches: Sequence[Batch]) -> None:
    """Replace the old and the reference's log-probs. The weights must still be those that sampled."""
    scorers = {"old_per_token_logps": score, "ref_per_token_logps": score_reference}
    with in_mode(trainer.model, training=True):
        for batch in micro_batches:
            batch |= {key: scorer(trainer, batch) for key, scorer in scorers.items() if key in batch}


def rounding_of(model: torch.nn.Module, accelerator: Accelerator) -> float:
    """The relative precision of a forward pass through `model`."""
    precision = {str(parameter.dtype) for parameter in model.parameters()} | {accelerator.mixed_precision}
    if precision & {"torch.bfloat16", "bf16"}:
        return BF16_ROUNDING
    tf32 = accelerator.device.type == "cuda" and _uses_tf32()
    return 2.0**-11 if tf32 or precision & {"torch.float16", "fp16"} else 2.0**-24


def _uses_tf32() -> bool:
    """torch 2.9 brought `fp32_precision`, and refuses to read the older flag once that is set."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def best_rows(rewards: np.ndarray, places: np.ndarray) -> list[int]:
    """Equal rewards come from one group after another, as a policy may lose most of its tasks and keep the easiest."""
    rewards = np.nan_to_num(rewards, nan=-np.inf)
    count = np.clip(np.count_nonzero(rewards == rewards.max(initial=-np.inf)), _FEWEST_ROWS, _MOST_ROWS)
    return np.lexsort((places, -rewards))[:count].tolist()


class _Kept(NamedTuple):
    step: int
    rows: Batch
    rewards: np.ndarray  # of those rows


class Recall:
    """Keeps a few well-rewarded rollouts of each recent step, to ask later whether the policy still writes them."""

    def __init__(self, trainer: TRLTrainer, ranks: Ranks, monitor: Monitor) -> None:
        self._trainer, self._ranks, self._monitor = trainer, ranks, monitor
        self._kept: deque[_Kept] = deque(maxlen=_STEPS)
        self._only_reward = np.nan  # that every rollout of the latest step earned, if there is one
        self._has_candidates = False  # The kept log-probs are normalised over them.

    def keep(self, step: int, batch: Batch, rewards: np.ndarray, places: np.ndarray) -> None:
        """For each row of this rank's batch, its reward and its place in its group."""
        best = best_rows(rewards, places)
        rows = select(batch, best)
        if "sampling_mask" in rows and rows["sampling_mask"].numel() > _MOST_KEPT_CANDIDATES:
            del rows["sampling_mask"]
        self._has_candidates = CANDIDATES in batch
        self._kept.append(_Kept(step, batches.moved_to(rows, "cpu"), rewards[best]))
        self._only_reward = rewards[0] if len(set(rewards.tolist())) == 1 else np.nan

    def __call__(self, step: int) -> float | None:
        """The share of their probability that those of `step` still have. Every rank calls this at the same step.

        One that had earned what all earn now, as by giving up, is no sign that the reward has changed, and is left out.
        """
        return self._retained(step, self._only_reward)

    def _retained(self, step: int, unless_it_earned: float = np.nan) -> float | None:
        kept = next((each for each in reversed(self._kept) if each.step <= step), None)
        if kept is None or self._monitor.is_off("recall"):
            return None
        with own_randomness(self._ranks.device):
            by_rank, error = self._ranks.attempt(lambda: self._ratios(kept.rows, kept.rewards != unless_it_earned))
        if error:
            self._monitor.switch_off("recall", error)
        ratios = [ratio for found in by_rank for ratio in found]
        return sum(ratios) / len(ratios) if ratios else None

    def is_intact(self, step: int) -> bool:
        """Whether the update of `step` has left the policy able to write the best rollouts that it learned from."""
        return (self._retained(step) or 0.0) >= _INTACT

    def is_lost(self, step: int) -> bool:
        """The opposite, where that is known."""
        ratio = self._retained(step)
        return ratio is not None and ratio < _INTACT

    def _ratios(self, rows: Batch, counts: np.ndarray) -> list[float]:
        rows = batches.moved_to(rows, self._ranks.device)
        with in_mode(self._trainer.model, training=False):
            now = score(self._trainer, rows)
        mask = batches.loss_mask(rows) & rows[TRAINER_LOGPS].isfinite()
        lacks_candidates = self._has_candidates and "sampling_mask" not in rows
        ratios = retained(rows[TRAINER_LOGPS], now, mask, _CUT_OFF_MASS if lacks_candidates else 0.0)
        return ratios.cpu()[mask.any(dim=1).cpu() & torch.from_numpy(counts)].tolist()


def retained(before: Tensor, now: Tensor, mask: Tensor, bias: float = 0.0) -> Tensor:
    """Each row's probability as a share of what it was, up to 2, from log-probs of shape (rows, tokens).

    Small changes are forgiven up to a drift that grows with the length, and by `bias` more where they are losses.
    That never pays for a token that has changed a lot, as one wrong answer spoils a completion of any length.
    """
    change = (now - before).nan_to_num(nan=-torch.inf)
    is_large = ((now.exp() - before.exp()).abs() > _LARGE_SHIFT + bias) | (change.abs() > _LARGE_LOG_SHIFT)
    large = torch.where(mask & is_large, change, 0.0).sum(dim=1)
    small = torch.where(mask & ~is_large, change, 0.0).sum(dim=1)
    tokens = mask.sum(dim=1)
    forgiven = small.clamp(min=-(_DRIFT_PER_TOKEN + bias) * tokens, max=_DRIFT_PER_TOKEN * tokens)
    return (large + small - forgiven).exp().clamp(max=2)
