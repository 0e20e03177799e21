"""Whether a model may share prefixes: what rules it out, and a comparison with its plain pass on a few made-up rows."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..ratio.rounding import noise_floor
from .compat import TRLTrainer
from .scoring import draws_random_numbers, in_mode, rounding_of, score
from .shared_model import SharedModel, Work

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_PROMPT, _COMPLETION = 10, 6  # tokens of a made-up row
_ROUNDINGS = 8  # Real models' hidden states differ by up to half as many between two orders of summing.
_FLOAT32_ERROR = 1e-4


def _obstacle(model: Any) -> str | None:
    """What a few short rows might not show, or could not be tried without harm."""
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers:
        return f"the model has {min(other_layers)} layers"
    attention = str(config._attn_implementation)
    if attention not in ("sdpa", "eager") and "flash" not in attention:
        return f"the model's attention is {attention}"
    if not getattr(model, "_supports_attention_backend", False):
        return "the model has an attention of its own"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or adapter.is_adaption_prompt or getattr(adapter, "alora_invocation_tokens", 0):
            return "the adapter goes by each token's place in its row"
    return None


def randomness(trainer: TRLTrainer) -> str | None:
    """With noise of its own in each row's pass, rows can be neither shared nor scored apart."""
    device = trainer.accelerator.device
    is_random = draws_random_numbers(partial(score, trainer, _made_up_rows(trainer.model, device)), device)
    return "dropout or noise makes each row's pass differ" if is_random else None


def difference(trainer: TRLTrainer, model: Any) -> str | None:
    """How the shared pass fails to give what the plain pass does. `model` may be wrapped for several ranks."""
    with in_mode(model, model.training):
        return _obstacle(trainer.accelerator.unwrap_model(model)) or _difference_on_a_trial(trainer, model)


def _difference_on_a_trial(trainer: TRLTrainer, model: Any) -> str | None:
    generates = model is trainer.model and not trainer.use_vllm
    inner = trainer.accelerator.unwrap_model(model)
    shared = SharedModel(inner, Work(), contain=lambda run: run(), is_forced=True)
    rows, rounding = _made_up_rows(inner, trainer.accelerator.device), rounding_of(inner, trainer.accelerator)

    def plain_and_shared(run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        plain = run()
        with shared.sharing():
            return plain.float(), run().float()

    plain, ours = plain_and_shared(partial(score, trainer, rows, model))
    gap = float((ours - plain)[rows["completion_mask"].bool()].abs().median())
    if not gap <= min(noise_floor(rounding), max(_FLOAT32_ERROR, 32 * rounding)):
        return f"log-probs differed by {gap:.1g} on a trial"
    plain, ours = plain_and_shared(partial(_hidden_states, trainer, model, shared.backbone, rows, generates))
    # The median, as in 16 bits rounding alone can send a token to another expert.
    error = float(((ours - plain).norm(dim=1) / plain.norm(dim=1)).median())
    if not error <= max(_FLOAT32_ERROR, _ROUNDINGS * rounding):
        return f"hidden states differed by {error:.2%} on a trial"
    return None


def _made_up_rows(model: Any, device: torch.device) -> dict[str, Tensor]:
    """Two prompts with a common start, of which one is padded, with two completions each."""
    size = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(size // 3, 2 * size // 3 + 1, (4, _PROMPT + _COMPLETION), generator=generator)
    mask = torch.ones_like(ids)
    ids[2, 3:7], mask[2:, :3] = ids[0, :4], 0
    ids[1, : _PROMPT + 1], ids[3, :_PROMPT] = ids[0, : _PROMPT + 1], ids[2, :_PROMPT]
    mask[0, -2:] = 0
    prompt_ids, completion_ids = ids.to(device).split([_PROMPT, _COMPLETION], dim=1)
    prompt_mask, completion_mask = mask.to(device).split([_PROMPT, _COMPLETION], dim=1)
    return {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": completion_ids,
        "completion_mask": completion_mask,
    }


def _hidden_states(trainer: TRLTrainer, model: Any, backbone: Any, rows: dict[str, Tensor], generates: bool) -> Tensor:
    """(tokens, hidden size) of the completions. With `generates`, their ends are computed from a prefill's cache."""
    ids = torch.cat([rows["prompt_ids"], rows["completion_ids"]], dim=1)
    mask = torch.cat([rows["prompt_mask"], torch.ones_like(rows["completion_mask"])], dim=1)
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    options: dict[str, Any] = {"use_cache": generates}
    parts = [slice(0, ids.size(1))]
    if generates:
        # transformers has renamed this argument.
        name = "cache" if "cache" in inspect.signature(backbone.forward).parameters else "past_key_values"
        options[name] = DynamicCache(config=backbone.config)
        parts = [slice(0, _PROMPT + 2), *(slice(place, place + 1) for place in range(_PROMPT + 2, _PROMPT + 4))]
    states: list[Tensor] = []
    with (
        backbone.register_forward_hook(lambda module, args, output: states.append(output.last_hidden_state)),
        trainer.accelerator.autocast(),
    ):
        for part in parts:
            model(
                input_ids=ids[:, part], attention_mask=mask[:, : part.stop], position_ids=positions[:, part], **options
            )
    return torch.cat(states, dim=1)[:, _PROMPT:].flatten(0, 1)
