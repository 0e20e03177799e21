"""A reward model as a shadow grader."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from .functions import RewardShaped, as_functions

_BATCH = 16


def as_graders(given: Any) -> list[RewardShaped]:
    """Functions stay as they are. A model, or its name or folder, becomes one."""
    graders = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    wrapped = [RewardModel(each) if isinstance(each, str | Path | torch.nn.Module) else each for each in graders]
    return as_functions("shadow_reward_funcs", wrapped)


class RewardModel:
    """Scores a prompt and its completion with the model's first logit, as TRL does for a training reward."""

    def __init__(self, model: Any) -> None:
        model = str(model) if isinstance(model, Path) else model
        name = model if isinstance(model, str) else getattr(model, "name_or_path", "")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            if isinstance(model, str):
                with torch.random.fork_rng([]):  # Loading must not move the random stream of training.
                    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"shadow_reward_funcs: cannot load a reward model and its tokenizer from {name!r}: {error}"
            ) from error
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        model.config.pad_token_id = self._tokenizer.pad_token_id  # It scores the last token that is not padding.
        self._model = model.eval()

    def to(self, device: torch.device) -> None:
        if self._model.device.type == "cpu":
            self._model.to(device)

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = [
            text if isinstance(text, str) else self._tokenizer.apply_chat_template(text, tokenize=False)
            for text in texts
        ]
        scores: list[float] = []
        for start in range(0, len(texts), _BATCH):
            inputs = self._tokenizer(
                texts[start : start + _BATCH],
                padding=True,
                padding_side="right",
                add_special_tokens=False,
                return_tensors="pt",
            )
            scores += self._model(**inputs.to(self._model.device)).logits[:, 0].float().tolist()
        return scores
