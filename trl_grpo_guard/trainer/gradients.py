"""Follows a fixed sample of the weights and of their gradients from one update to the next.

A fresh batch knows nothing of the updates before it. So its gradient g is a fair judge of them: -g · (w - w_before)
is what they took off the loss, to first order. All sums stay on the device, for the caller to read with its own.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..monitor.records import Agreement, Objective, Update
from ..stats.totals import Totals
from .distributed import reduce, tensor_parallel_size
from .weights import local

_FEWEST, _MOST, _ONE_IN = 2**17, 2**20, 64  # coordinates on each rank
_SMALLEST_GRADIENT = 1e-7  # Near Adam's epsilon, even a sound update is rounded away.
_LONGEST_QUEUE = 1000
_KAHAN = ("kahan_comp", "compensation")  # where an optimizer keeps what a 16-bit weight cannot hold


def peak_rate(optimizer: torch.optim.Optimizer) -> float:
    """transformers' schedules peak at `initial_lr`. `OneCycleLR` starts there, and others may go above it too."""
    rates = (group.get(key, 0.0) for group in optimizer.param_groups for key in ("initial_lr", "max_lr", "lr"))
    return max(map(float, rates), default=0.0)


def current_rate(optimizer: torch.optim.Optimizer) -> float:
    return max((float(group["lr"]) for group in optimizer.param_groups), default=0.0)


def momentum_of(optimizer: torch.optim.Optimizer) -> float:
    """Adam's first beta, or its like. Where an optimizer does not say, the usual one is assumed."""
    group = optimizer.param_groups[0]
    if "betas" in group:
        return float(group["betas"][0])
    if "beta2_decay" in group:  # torch's Adafactor
        return 0.0
    return float(group.get("momentum", group.get("beta1", Agreement.momentum)) or 0.0)


def obstacle(args: Any, model: torch.nn.Module) -> str:
    """Why the gradients cannot tell whether the run learns, or nothing."""
    if not (getattr(args, "steps_per_generation", None) and getattr(args, "num_generations", None)):
        return "this trainer does not say which batches are fresh"
    if getattr(args, "use_adaptive_entropy", False):
        return "use_adaptive_entropy adds a term of unknown size to them"
    if tensor_parallel_size(args) > 1:
        return "tensor parallelism splits the gradients in another way than the weights"
    is_fsdp1 = any(getattr(each, "_fsdp_flattened", False) for each in model.parameters())
    return "FSDP1 reshapes the weights between steps" if is_fsdp1 else ""


def meter_for(args: Any, model: torch.nn.Module, optimizer: Any) -> "GradientMeter":
    return DeepSpeedMeter(model, optimizer, args.world_size) if args.deepspeed_plugin else GradientMeter(optimizer)


class GradientMeter:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._sample = _Coordinates([])
        self._size = 0  # of all trained weights, on all ranks
        self._is_fresh, self._rate = False, 0.0
        self._judged: Tensor | None = None  # the weights that the latest fresh batch saw
        self._unjudged = torch.zeros(())  # an update that only a batch with no gradient has met so far
        self._rates_since = self._rates_judged = 0.0
        self._before = self._after = self._gradient = self._old_gradient = torch.zeros(0)

    def step_begins(self, is_fresh: bool) -> None:
        self._is_fresh, self._rate = is_fresh, current_rate(self._optimizer)
        left = any(each.grad is not None for each in self._sample.parameters)
        self._old_gradient = self._gradients() if left else torch.zeros(0)

    @torch.no_grad()
    def before_update(self) -> Totals:
        """For `agreement`, and to see whether anything but the optimizer has been at work."""
        self._rate = current_rate(self._optimizer)
        trained = [each for group in self._optimizer.param_groups for each in group["params"] if each.requires_grad]
        if list(map(id, trained)) != list(map(id, self._sample.parameters)):
            if self._sample.parameters:
                self._judged = None
            self._sample, self._size = _Coordinates(trained), sum(each.numel() for each in trained)
            self._before = self._after = self._weights()
        weights, self._gradient = self._weights(), self._gradients()
        meddling = {
            "by_update": (self._before - self._after).abs().sum(),
            "since_update": (self._after - weights).abs().sum(),
            "size": weights.abs().sum(),
            "old_gradient": self._old_gradient.abs().sum(),
        }
        self._before = weights
        return Totals(meddling) + self._judge(weights)

    @torch.no_grad()
    def after_update(self) -> Totals:
        """For `changed_share`."""
        self._after, pushed = self._weights(), self._gradient.abs() > _SMALLEST_GRADIENT
        changed = pushed & (self._after != self._before)
        return Totals({"pushed": pushed.count_nonzero(), "changed": changed.count_nonzero()})

    def pending(self) -> dict[str, float]:
        """The part of this step's `agreement` that is not on the device."""
        of_the_optimizer = {"peak": peak_rate(self._optimizer), "momentum": momentum_of(self._optimizer)}
        return {"weights": self._size, "rate": self._rate, "rates": self._rates_judged} | of_the_optimizer

    def state_dict(self) -> dict[str, Any] | None:
        """With it, the first batch after a resume judges the last update before it."""
        if self._judged is None:
            return None
        tensors = {"judged": self._judged, "unjudged": self._unjudged}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()} | {"rates": self._rates_since}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self._judged = torch.tensor(state["judged"], device=device)
        self._unjudged = torch.tensor(state["unjudged"], device=device)
        self._rates_since = state["rates"]

    def _judge(self, weights: Tensor) -> Totals:
        sums, self._rates_judged = torch.zeros(4), 0.0
        if self._is_fresh:
            if self._judged is not None and len(self._judged) == len(weights):
                moved, self._rates_judged = weights - self._judged, self._rates_since
                # With no momentum, or under routing, a tie moves nothing. The next batch then judges in its place.
                is_late = ~moved.any() & self._unjudged.any()
                moved = torch.where(is_late, self._unjudged, moved)
                self._unjudged = moved * ~self._gradient.any()
                # An elementwise product, as a matrix product would follow autocast and TF32.
                drop, squares = -(self._gradient * moved).sum(), moved.square().sum()
                sums = torch.stack([drop, squares, torch.full_like(drop, len(moved)), is_late.float()])
            else:
                self._unjudged = weights.new_zeros(())
            self._judged, self._rates_since = weights, 0.0
        self._rates_since += self._rate
        return Totals({"agreement": sums})

    def _weights(self) -> Tensor:
        parameters = self._sample.parameters
        weights, states = self._sample.read(parameters), [self._optimizer.state.get(each, {}) for each in parameters]
        for key in _KAHAN:
            if any(state.get(key) is not None for state in states):
                weights = weights + self._sample.read([state.get(key) for state in states])
        return weights

    def _gradients(self) -> Tensor:
        return self._sample.read([each.grad for each in self._sample.parameters])


class DeepSpeedMeter(GradientMeter):
    """DeepSpeed updates inside its backward pass, and frees the gradients. A hook on its inner optimizer sees them."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, ranks: int) -> None:
        super().__init__(optimizer)
        self._size = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters() if each.requires_grad)
        self._stride = _stride_for(self._size // ranks)
        self._weights_seen: list[Tensor] = []  # of each shard, in this step
        self._gradients_seen: list[Tensor] = []
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        optimizer.register_step_pre_hook(self._note_shards)

    @torch.no_grad()
    def before_update(self) -> Totals:
        if not self._weights_seen:  # The update overflowed, or had nothing to train on.
            self._is_fresh, self._rate = False, 0.0
            return self._judge(torch.zeros(0))
        weights, self._gradient = torch.cat(self._weights_seen), torch.cat(self._gradients_seen)
        self._weights_seen, self._gradients_seen = [], []
        if self._judged is not None and len(self._judged) != len(weights):  # Other parameters had a gradient.
            self._judged = None
        return self._judge(weights)

    def after_update(self) -> Totals:
        return Totals()  # Its own copy of the weights is in float32.

    @torch.no_grad()
    def _note_shards(self, optimizer: torch.optim.Optimizer, _: Any, options: dict[str, Any]) -> None:
        """ZeRO steps a few shards at a time. Its Adam for the CPU may be left to clip them, by `grad_scale`."""
        shards = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if shards:
            sample = _Coordinates(shards, self._stride)
            self._weights_seen.append(sample.read(shards))
            self._gradients_seen.append(sample.read([each.grad for each in shards]) * options.get("grad_scale", 1.0))


class QueuedMeter:
    """For a callback, which hears of the rewards only when the trainer logs. Until then the sums wait on the device."""

    def __init__(self, args: Any, model: torch.nn.Module, optimizer: Any) -> None:
        self._meter, self._args = meter_for(args, model, optimizer), args
        self._period, self._micro_steps = Objective.of(args).micro_steps_per_batch, 0
        self._steps: deque[tuple[Tensor, dict[str, float]]] = deque(maxlen=_LONGEST_QUEUE)
        self._effect = Totals()

    def step_begins(self) -> None:
        self._meter.step_begins(self._micro_steps % self._period == 0)

    def micro_step_ended(self) -> None:
        self._micro_steps += 1

    def before_update(self) -> None:
        self.micro_step_ended()
        sums = self._meter.before_update().sums["agreement"]
        self._steps.append((sums.to(self._args.device), self._meter.pending()))

    def after_update(self) -> None:
        self._effect = self._meter.after_update()

    def take(self) -> dict[str, Any]:
        """Return the fields of a `StepRecord` for the steps since the last call. All ranks call it together."""
        if not self._steps:
            return {}
        sums, pending = zip(*self._steps, strict=True)
        self._steps.clear()
        queued = Totals({"agreement": torch.stack(sums)}) + self._effect
        totals = reduce(queued, self._args.device, self._args.world_size)
        steps = zip(totals["agreement"].reshape(-1, 4), pending, strict=True)
        share = changed_share(totals, pending[-1]["rate"], pending[-1]["peak"])
        return {
            "agreements": [each for sums, pending in steps for each in agreement({"agreement": sums}, pending)],
            "update": None if share is None else Update(changed_share=share),
        }


def agreement(totals: Mapping[str, Any], pending: Mapping[str, float]) -> list[Agreement]:
    """From the sums over all ranks. Whether they hold shards or copies, the sample stands for all of the weights."""
    drop, squares, sampled, late = map(float, totals["agreement"])
    if not (sampled and pending["rates"]):
        return []
    drop *= pending["weights"] / sampled
    distance = (squares / sampled) ** 0.5
    return [Agreement(drop, distance, pending["rates"], pending["peak"], late > 0, pending["momentum"])]


def changed_share(totals: Mapping[str, Any], rate: float, peak: float) -> float | None:
    if totals.get("pushed", 0) < 32 or not rate:
        return None
    share = totals["changed"] / totals["pushed"]
    # During warm-up and at the end of a decay, updates are meant to be tiny, so only a large effect counts.
    return share if rate >= peak / 2 or share > 0.5 else None


def _stride_for(size: int) -> int:
    """A prime, which meets all columns of a matrix. `size` is that of this rank's shards."""
    least = -(-size // min(max(size // _ONE_IN, _FEWEST), _MOST)) or 1
    return least if least == 1 else next(n for n in count(max(least, 3)) if all(n % k for k in range(2, n)))


class _Coordinates:
    """Every few coordinates of this rank's shards, laid end to end."""

    def __init__(self, parameters: Sequence[Any], stride: int | None = None) -> None:
        self.parameters = parameters
        sizes = [local(each).numel() for each in parameters]
        stride = stride or _stride_for(sum(sizes))
        self._places, start = list[range](), 0
        for size in sizes:
            self._places.append(range(start, size, stride))
            start = (start - size) % stride

    def read(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """One tensor for each parameter. `None` stands for zeros."""
        if not tensors:
            return torch.zeros(0)
        device = self.parameters[0].device
        parts = [
            torch.zeros(len(places), device=device)
            if tensor is None
            else local(tensor).detach().reshape(-1)[places.start :: places.step].to(device)
            for tensor, places in zip(tensors, self._places, strict=True)
        ]
        return torch.cat(parts).float()
