"""Whether a model may share prefixes: what rules it out, and a comparison with its plain pass on a few made-up rows."""

import inspect
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from torch import Tensor
from transformers import DynamicCache

from ..ratio.rounding import EXACT_FLOOR, TYPICAL_LOGIT, noise_floor
from ..routing.batches import Batch
from . import compat
from .compat import TRLTrainer
from .scoring import draws_random_numbers, in_mode, rounding_of, score, select
from .shared_model import SharedModel, Work

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_ADAPTERS_OF_SINGLE_TOKENS = ("LORA", "ADALORA", "LOHA", "LOKR", "VERA", "IA3", "OFT", "LN_TUNING", "TRAINABLE_TOKENS")
_PROMPT, _COMPLETION = 10, 6  # tokens of a made-up row
_FLOAT32_ERROR = 1e-4


def reason_not_to_try(trainer: TRLTrainer) -> str | None:
    """What rules out any change to the rows of a pass."""
    if compat.replacement():
        return f"{compat.replacement()} runs the model in its own way"
    if any(is_compiled_module(module) or module._compiled_call_impl for module in trainer.model_wrapped.modules()):
        return "the model is compiled"
    # No trial could tell, as a fresh adapter adds nothing yet.
    for adapter in getattr(trainer.model, "peft_config", {}).values():
        if adapter.peft_type not in _ADAPTERS_OF_SINGLE_TOKENS or getattr(adapter, "alora_invocation_tokens", None):
            return "this kind of adapter may depend on a token's row or batch"
    return trainer._missing_parts.get(compat.PREFIXES) or trainer._missing_parts.get(compat.LOSS)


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
    return None


def randomness(trainer: TRLTrainer) -> str | None:
    """With noise of its own in each row's pass, rows can be neither shared nor scored apart."""
    device = trainer.accelerator.device
    is_random = draws_random_numbers(partial(score, trainer, _made_up_rows(trainer.model, device)), device)
    return "dropout or noise makes each row's pass differ" if is_random else None


def difference(trainer: TRLTrainer, model: Any) -> str | None:
    """How the shared pass fails to give what the plain pass does. `model` may be wrapped for several ranks."""
    inner = trainer.accelerator.unwrap_model(model)
    rows, rounding = _made_up_rows(inner, trainer.accelerator.device), rounding_of(inner, trainer.accelerator)
    with in_mode(model, training=False):
        reason = _obstacle(inner) or _in_log_probs(trainer, model, rows, score(trainer, rows, model), _FLOAT32_ERROR)
        if reason:
            return reason
        generates = model is trainer.model and not trainer.use_vllm
        shared = _forced(inner)
        plain = _hidden_states(trainer, model, shared.backbone, rows, generates)
        with shared.sharing():
            errors = (_hidden_states(trainer, model, shared.backbone, rows, generates) - plain).norm(dim=1)
    error = _upper_quartile(errors / plain.norm(dim=1))
    # Rounding adds up over the layers. In bf16 this allows SmolLM2 twice what two of its own kernels differ by.
    allowed = max(_FLOAT32_ERROR, (4 + shared.config.num_hidden_layers**0.5) * rounding)
    return None if error <= allowed else f"hidden states differed by {error:.2%}"


def difference_on_real_rows(trainer: TRLTrainer, batch: Batch) -> str | None:
    """The ratio audit could miss an error in the prompts, as the sampler's prefill would have it too."""
    lengths = batch["prompt_mask"].sum(dim=1) + batch["completion_mask"].sum(dim=1)
    rows = select(batch, [int(lengths.argmax()), int(lengths.argmin())])
    with in_mode(trainer.model, training=False):
        with _forced(trainer.accelerator.unwrap_model(trainer.model), is_paused=True).sharing():
            plain = score(trainer, rows)
        return _in_log_probs(trainer, trainer.model, rows, plain, EXACT_FLOOR)


def _in_log_probs(trainer: TRLTrainer, model: Any, rows: Batch, plain: Tensor, in_float32: float) -> str | None:
    inner = trainer.accelerator.unwrap_model(model)
    is_real = rows["completion_mask"].bool()
    with _forced(inner).sharing():
        gaps = (score(trainer, rows, model) - plain)[is_real].abs()
    if not len(gaps):
        return None
    scale = min(trainer.args.temperature, 1)
    # A fine-tuned model is sure of itself. A made-up token is then far below the top one, and both logits are rounded.
    logit_size = TYPICAL_LOGIT - 2 * scale * float(plain[is_real].mean())
    gap = scale * _upper_quartile(gaps)
    allowed = noise_floor(rounding_of(inner, trainer.accelerator), logit_size, least=in_float32)
    return None if gap <= allowed else f"log-probs differed by {gap:.1g}"


def _forced(model: Any, is_paused: bool = False) -> SharedModel:
    shared = SharedModel(model, Work(), contain=lambda run: run(), is_forced=True)
    shared.is_paused = is_paused
    return shared


def _upper_quartile(errors: Tensor) -> float:
    """Not the largest, as in 16 bits rounding alone can send a token to another expert."""
    return float(errors.float().quantile(0.75))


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
    return torch.cat(states, dim=1)[:, _PROMPT:].flatten(0, 1).float()
