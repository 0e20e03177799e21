"""Reads the policy's hidden state at the last token of prompts, through TRL's own tokenizer call and forward pass."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...core.containment import attempt
from ..randomness import own_randomness
from ..ranks import Ranks
from .isolation import in_mode, swapped
from .tapped import TappedTrainer

_DEPTH = 2 / 3  # The last layers turn to the next token, and say less of the prompt as a whole.


class _DeepEnough(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class PolicyReader:
    """The trainer, as routing's `PromptReader`. Weights, modes and random streams stay untouched."""

    def __init__(self, trainer: TappedTrainer) -> None:
        self._trainer, self._ranks = trainer, Ranks(trainer.accelerator)
        self.error: str | None = None

    def hidden_states(self, rows: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self.error is not None:
            return None
        # A sharded model needs as many forward passes on every rank.
        padded = [*rows, *[rows[-1]] * (-len(rows) % self._ranks.count)]
        with own_randomness(self._ranks.device), in_mode(self._trainer.model, training=False):
            outcomes = self._ranks.objects(attempt(lambda: self._read(padded[self._ranks.my_part(len(padded))])))
        self.error = next((error for _, error in outcomes if error), None)
        if self.error is not None:
            return None
        return np.nan_to_num(np.concatenate([states for states, _ in outcomes])[: len(rows)], posinf=0, neginf=0)

    def agreed(self, scores: np.ndarray) -> np.ndarray:
        return self._ranks.objects(scores)[0]

    @cached_property
    def _layer(self) -> torch.nn.Module:
        model = self._trainer.model
        count = model.config.get_text_config().num_hidden_layers
        stacks = [
            module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == count and "vis" not in name
        ]
        if not stacks:
            raise ValueError(f"The model has no list of {count} layers to read a hidden state from.")
        return stacks[0][max(round(_DEPTH * count), 1) - 1]

    def _read(self, rows: list[dict[str, Any]]) -> np.ndarray:
        trainer = self._trainer
        rows = trainer.data_collator([dict(row) for row in rows])
        names = [row.get("environment") if getattr(trainer, "_multi_environment", False) else None for row in rows]
        with swapped(trainer, _batch_environments=names):
            ids = trainer._tokenize_prompts([_text_of(row.get("prompt")) for row in rows])[0]
        size = trainer.args.per_device_train_batch_size
        return torch.cat([self._forward(ids[at : at + size]) for at in range(0, len(ids), size)]).numpy()

    def _forward(self, prompts: list[list[int]]) -> Tensor:
        trainer, seen = self._trainer, []
        # Padded on the right, so that no token's position moves, and by one token more for TRL to score.
        ids = pad_sequence([torch.tensor([*row, trainer._pad_id]) for row in prompts], True, trainer._pad_id)
        lengths = torch.tensor([len(row) for row in prompts])
        mask = (torch.arange(ids.size(1)) <= lengths[:, None]).long()

        def keep(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            # Counted from the end, as prompt tuning puts tokens of its own in front.
            seen.append(states[torch.arange(len(prompts)), lengths - 1 - ids.size(1)].float().cpu())
            if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):  # These follow a pass to its end.
                raise _DeepEnough

        with self._layer.register_forward_hook(keep), suppress(_DeepEnough):
            device = self._ranks.device
            trainer._get_per_token_logps_and_entropies(trainer.model, ids.to(device), mask.to(device), 1)
        return seen[0]


def _text_of(prompt: Any) -> Any:
    """The prompt without its images. An environment's row may have no prompt."""
    if isinstance(prompt, str):
        return prompt
    return [
        {**message, "content": [part for part in message["content"] if part.get("type") == "text"]}
        if isinstance(message.get("content"), list)
        else message
        for message in prompt or [{"role": "user", "content": ""}]
    ]
