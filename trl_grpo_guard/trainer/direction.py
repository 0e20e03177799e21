"""Whether the loss favours a group's better rollouts, by its gradient with respect to their log-probs.

That holds of any loss that learns from rewards, so it needs no knowledge of this one. Nothing here reads the device.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..monitor.records import Direction, RunFacts
from ..objective.advantages import outcome_advantages
from ..routing import batches
from ..routing.assembly import Generation
from ..routing.batches import GROUP, MERIT, Batch
from ..stats.totals import Totals
from .distributed import Contain

_MOST_ROWS = 512  # of a step, as every pair of them is compared


@dataclass
class _MicroBatch:
    groups: Tensor  # (rows,)
    merits: Tensor  # (rows,), the advantages that the rewards call for
    mask: Tensor  # (rows, tokens)
    gradients: list[Tensor] = field(default_factory=list)  # (rows, tokens), one for each backward pass


class DirectionMeter:
    def __init__(self, facts: RunFacts, device: torch.device) -> None:
        self._facts, self._device = facts, device
        self._groups_seen = 0
        self._micro_batches: list[_MicroBatch] = []

    def label(self, generation: Generation) -> None:
        """Give each row its group and its merit, which then follow it however the batch is shuffled or reused."""
        rollouts, objective = generation.rollouts, self._facts.objective
        if any(played.has_other_rows for played in generation.rounds):
            return
        scaling = objective.scale_rewards, objective.multi_objective_aggregation
        merits = outcome_advantages(rollouts.rewards, self._facts.reward_weights, 0.0, *scaling)
        merits[rollouts.steps_vary] = 0  # Step rewards may rightly overrule the outcome.
        groups = self._groups_seen + generation.origins // merits.shape[1]
        self._groups_seen += len(merits)
        generation.batch[GROUP] = torch.from_numpy(groups).to(self._device)
        generation.batch[MERIT] = torch.from_numpy(merits.ravel()[generation.origins]).float().to(self._device)

    def watch_log_probs(self, inputs: Batch, logps: Tensor | None) -> None:
        if GROUP in inputs and logps is not None and logps.requires_grad:
            micro_batch = self._add(inputs, batches.loss_mask(inputs)[:, : logps.size(1)])
            logps.register_hook(micro_batch.gradients.append)

    def watch_logits(self, inputs: Batch, model: torch.nn.Module, contain: Contain) -> RemovableHandle | None:
        """For a loss that calls the model itself. A token's own logit gets its log-prob's gradient, times 1 − p."""
        if GROUP not in inputs or not self._facts.blind_spot:
            return None
        tokens = inputs["completion_ids"]
        rows, width = tokens.shape

        def watch(ids: Any, logits: Any) -> None:
            if not (isinstance(ids, Tensor) and isinstance(logits, Tensor) and logits.requires_grad):
                return
            if logits.dim() != 3 or len(logits) != rows or min(ids.size(1), logits.size(1)) <= width:
                return
            is_aligned = (ids[:, -width:] == tokens).all(dim=1, keepdim=True)
            gradients = self._add(inputs, batches.loss_mask(inputs) & is_aligned).gradients
            index = tokens[..., None].to(logits.device)
            logits.register_hook(lambda grad: gradients.append(grad[:, -width - 1 : -1].gather(2, index)[..., 0]))

        def after_forward(_: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            contain(lambda: watch(args[0] if args else kwargs.get("input_ids"), getattr(output, "logits", None)))

        return model.register_forward_hook(after_forward, with_kwargs=True)

    @torch.no_grad()
    def take_totals(self) -> Totals:
        """Of the step's backward passes, for `direction_of`."""
        seen = [each for each in self._micro_batches if each.gradients]
        self._micro_batches = []
        if not seen:
            return Totals({"direction": torch.zeros(3)})
        pushes = []
        for each in seen:
            gradient = torch.stack(each.gradients).float().sum(dim=0).to(self._device)
            pushes.append(-torch.where(each.mask, gradient, 0.0).sum(dim=1) / each.mask.sum(dim=1))
        groups, merits = torch.cat([each.groups for each in seen]), torch.cat([each.merits for each in seen])
        kept = groups.argsort(stable=True)[:_MOST_ROWS]
        return Totals({"direction": concordance(groups[kept], merits[kept], torch.cat(pushes)[kept])})

    def _add(self, inputs: Batch, mask: Tensor) -> _MicroBatch:
        self._micro_batches.append(_MicroBatch(inputs[GROUP], inputs[MERIT], mask))
        return self._micro_batches[-1]


def concordance(groups: Tensor, merits: Tensor, pushes: Tensor) -> Tensor:
    """Over the pairs within a group, each weighted by its difference in merit. `pushes` raise a row's log-probs.

    Returns the weight of the pairs in which the better row is pushed harder less that of the opposite ones, the weight
    of all pairs, and the number of rows in them. Only order counts, as clipping and importance weights change sizes.
    """
    is_known = pushes.isfinite()
    is_pair = (groups[:, None] == groups) & is_known[:, None] & is_known & ((pushes[:, None] != 0) | (pushes != 0))
    gaps = torch.where(is_pair, merits[:, None] - merits, 0.0)
    signs = (pushes[:, None] - pushes).nan_to_num().sign()
    return torch.stack([(gaps * signs).sum(), gaps.abs().sum(), (gaps != 0).any(dim=1).sum().float()])


def direction_of(totals: dict[str, Any], group_size: int) -> Direction | None:
    agreeing, weight, rows = map(float, totals["direction"])
    return Direction(agreeing / weight, rows / group_size) if weight else None
