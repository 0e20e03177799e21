"""Makes SmolLM2 several times faster on a CPU, for every arm alike. Results change only by rounding."""

from typing import Any

import torch
import trl.trainer.utils
from transformers import AutoModelForCausalLM, DynamicCache


def load_fast(folder: str, completion_length: int) -> Any:
    trl.trainer.utils._use_triton = lambda device: True  # There it only says to leave out the prompt's logits.
    model = _load(folder, attn_implementation="eager")
    forward = model.model.forward

    def read_each_prompt_once(input_ids, attention_mask, position_ids=None, cache=None, **_):
        if cache is not None and cache.get_seq_length():
            return forward(input_ids, attention_mask, position_ids, cache, use_cache=True)
        cut = input_ids.size(1) - (completion_length if cache is None else 1)
        cache = DynamicCache(config=model.config) if cache is None else cache
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        places = (mask.cumsum(dim=1) - 1).clamp(min=0)
        starts, rows = torch.stack([input_ids, mask, places], dim=1)[..., :cut].unique(dim=0, return_inverse=True)
        first = forward(*starts.unbind(dim=1), cache, use_cache=True).last_hidden_state
        cache.batch_select_indices(rows)
        rest = forward(input_ids[:, cut:], mask, places[:, cut:], cache, use_cache=True)
        rest.last_hidden_state = torch.cat([first[rows], rest.last_hidden_state], dim=1)
        return rest

    model.model.forward = read_each_prompt_once
    return model


class _DistinctTokens:
    """Stands in for TRL's head, which is slow on a CPU. An agent's rollouts repeat most of each other's tokens."""

    head: Any = None

    @classmethod
    def apply(cls, states: torch.Tensor, weight: Any, bias: Any, labels: torch.Tensor, *more: Any) -> Any:
        distinct, places = torch.cat([states.detach().float(), labels[:, None]], 1).unique(dim=0, return_inverse=True)
        rows = torch.arange(len(places))
        firsts = places.new_zeros(len(distinct)).scatter_reduce(0, places, rows, "amin", include_self=False)
        outputs = cls.head.apply(states[firsts], weight, bias, labels[firsts], *more)
        return tuple(None if output is None else output[places] for output in outputs)


def load_agent(folder: str) -> Any:
    _DistinctTokens.head = _DistinctTokens.head or trl.trainer.utils._ChunkedLogProbFunction
    trl.trainer.utils._ChunkedLogProbFunction = _DistinctTokens
    return _load(folder)


def _load(folder: str, **options: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)
    # For a strided input, torch copies the head's weights for each row.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format))
    return model
