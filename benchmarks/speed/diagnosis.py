"""What it costs to explain a gap and to take a snapshot. Other ranks wait for both."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_grpo_guard.routing.batches import SAMPLER_LOGPS, TRAINER_LOGPS
from trl_grpo_guard.trainer.experiments import Experiments
from trl_grpo_guard.trainer.gaps import Audited, gap_profile, token_rows

from ..common import build, train_quietly
from . import cases
from .step_time import now

OPENINGS = [
    "The old man looked out over the harbour and thought about the winter when",
    "To work out how many apples are left in the basket, we first need to",
    "There are three reasons why a program that ran well yesterday might fail today, and",
    "When the council met on Tuesday to discuss the new bridge, most of the members",
]
SAMPLERS: dict[str, dict[str, Any]] = {
    "healthy": {},
    "top_p=0.95": {"top_p": 0.95},
    "temperature=0.9": {"temperature": 0.9},
    "other weights": {"noise": 0.3},
}


class Outside:
    """A `rollout_func` with its own bf16 copy of the first weights, as vLLM has. Its prompts are all of one length."""

    def __init__(self, noise: float = 0.0, **sampling: Any) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(cases.smol_lora()["model"], dtype=torch.bfloat16)
        gains = self._model.model.norm.weight.data
        gains *= 1 + noise * torch.randn(gains.shape, generator=torch.Generator().manual_seed(0))
        self._sampling = {"do_sample": True, "top_k": 0, "eos_token_id": -1} | sampling

    def __call__(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        model = self._model.to(trainer.model.device)
        ids = torch.tensor([row[:12] for row in trainer.processing_class(prompts)["input_ids"]], device=model.device)
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=trainer.max_completion_length,
            output_scores=True,
            return_dict_in_generate=True,
            use_cache=True,
            **self._sampling,
        )
        tokens = output.sequences[:, ids.size(1) :]
        logps = torch.stack(output.scores, dim=1).log_softmax(dim=2).gather(2, tokens[..., None])[..., 0]
        return {"prompt_ids": ids.tolist(), "completion_ids": tokens.tolist(), "logprobs": logps.tolist()}


def _seconds(action: Callable[[], Any]) -> float:
    start = now()
    action()
    return now() - start


def _one_step(**options: Any) -> tuple[Any, float]:
    prompts = Dataset.from_dict({"prompt": OPENINGS, "dead": [False] * len(OPENINGS)})
    settings = cases.smol_lora() | {"train_dataset": prompts, "per_device_train_batch_size": 16, "beta": 0.0}
    trainer = build(max_steps=1, **settings | options)
    return trainer, _seconds(lambda: train_quietly(trainer))


def diagnosis_cost() -> str:
    step = _one_step(stock=True, rollout_func=Outside())[1]
    cells, explain = [], Experiments.explain_gap
    for name, sampling in SAMPLERS.items():
        spent = []

        def timed(*arguments: Any, spent: list[float] = spent) -> Any:
            start, diagnosis = now(), explain(*arguments)
            spent.append(now() - start)
            return diagnosis

        with patch.object(Experiments, "explain_gap", timed):
            trainer, _ = _one_step(rollout_func=Outside(**sampling))
        said = [found for found in trainer.findings if found.code.startswith("ratio.")]
        named = ", ".join(" ".join([found.code, *found.evidence.get("settings", ())]) for found in said)
        cells.append(f"{name}: {sum(spent) / step:.2f}× ({named})")
    return f"{'; '.join(cells)}. A stock step takes {step:.1f} s"


def snapshot_cost(rows: int = 256, tokens: int = 16_384) -> str:
    tokenizer = AutoTokenizer.from_pretrained(cases.smol_lora()["model"])
    logps, ids = -torch.rand(rows, tokens), torch.randint(len(tokenizer), (rows, tokens))
    batch = {"prompt_ids": ids[:, :512], "completion_ids": ids, TRAINER_LOGPS: logps, SAMPLER_LOGPS: logps * 1.01}
    batch |= {f"{part}_mask": torch.ones_like(batch[f"{part}_ids"]).bool() for part in ("prompt", "completion")}
    audited, kept = Audited.of(batch, {}), _seconds(lambda: Audited.of(batch, {}))
    shown = _seconds(lambda: (token_rows(audited.shown, tokenizer), audited.worst.tokens(tokenizer)))
    return (
        f"{shown:.2f} s; choosing its rows {kept:.2f} s; a finding's profile "
        f"{_seconds(lambda: gap_profile(batch)):.2f} s"
    )
