"""Three tasks, each with a true score that is known far more exactly than a training curve shows it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import exact, tiny
from trl_grpo_guard.demo import addition

from ..common import MODELS
from ..routing.tasks import AdditionTask

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = "cat dog sun tree car book fish milk road star rain king ship door bird lamp rock wind hand fire"


@dataclass(frozen=True)
class Task:
    options: Callable[[], dict[str, Any]]  # for the config and the trainer
    score: Callable[[Any], float]
    group_size: int
    steps: int
    sweep: tuple[float, ...]


@cache
def _addition() -> Task:
    """Sums of three digits, from a warm start, with a reward of 0 or 1."""
    sums = AdditionTask(MODELS)
    options = {"model": sums.folder, "reward_funcs": addition.correct_sum, "train_dataset": sums.train}
    return Task(
        lambda: options | sums.rollout_settings,
        lambda model: sums.score(model, True)["pass_at_1"],
        group_size=8,
        steps=100,
        sweep=(3e-5, 1e-4, 3e-4, 1e-3, 3e-3),
    )


@cache
def _letters() -> Task:
    """A random model is paid the share of its letters, up to 16, that are from a to e."""
    tokenizer, rows = tiny.make_tokenizer(), tiny.prompts(1024)
    asked = tokenizer(list(rows["prompt"]), return_tensors="pt", padding=True)

    @torch.no_grad()
    def score(model: Any) -> float:
        # The same random numbers for every model, so that a small gain is not lost in sampling noise.
        noise, found, cache = torch.Generator().manual_seed(0), [], None
        ids, mask = asked["input_ids"], asked["attention_mask"]
        for _ in range(16):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
            output = model(ids, mask, positions, cache, use_cache=True)
            chances, cache = output.logits[:, -1].softmax(-1), output.past_key_values
            ids = torch.multinomial(chances, 1, generator=noise)
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            found.append(ids[:, 0])
        texts = [row[: row.index(tiny.EOS) + 1] if tiny.EOS in row else row for row in torch.stack(found, 1).tolist()]
        return sum(tiny.early_letters(texts)) / len(texts)

    options = {"model": tiny.model_folder(), "reward_funcs": tiny.early_letters, "train_dataset": rows}
    return Task(lambda: options | {"max_completion_length": 16}, score, 8, 40, (3e-4, 1e-3, 3e-3, 1e-2, 3e-2))


@cache
def _smol() -> Task:
    """SmolLM2 with LoRA has one token to continue "cat dog sun, cat dog", and is paid for " sun"."""
    tokenizer, rng = AutoTokenizer.from_pretrained(SMOL), random.Random(0)
    drawn = [rng.sample(_WORDS.split(), 3) for _ in range(2048)]
    rows = [{"prompt": f"{a} {b} {c}, {a} {b}", "word": f" {c}"} for a, b, c in drawn]
    held_out, rows = rows[:96], [row for row in rows[96:] if row not in rows[:96]]
    asked = tokenizer([row["prompt"] for row in held_out], return_tensors="pt", padding=True, padding_side="left")
    right = torch.tensor([tokenizer.encode(row["word"]) for row in held_out])

    def right_word(completions: list[str], word: list[str], **_: Any) -> list[float]:
        return [float(given == wanted) for given, wanted in zip(completions, word, strict=True)]

    @torch.no_grad()
    def score(model: Any) -> float:
        return model(**asked, logits_to_keep=1).logits[:, -1].float().softmax(-1).gather(1, right).mean().item()

    def options() -> dict[str, Any]:
        model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
        # Given a slice, torch copies the frozen output layer once for each row.
        model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0].contiguous())
        return {
            "model": model,
            "processing_class": tokenizer,
            "peft_config": LoraConfig(
                r=16, lora_alpha=32, target_modules=["v_proj", "down_proj"], layers_to_transform=list(range(20, 30))
            ),
            "reward_funcs": right_word,
            "train_dataset": Dataset.from_list(rows),
            "max_completion_length": 1,
        }

    return Task(options, score, group_size=4, steps=30, sweep=(3e-4, 1e-3, 3e-3))


def first_letter() -> Task:
    """A random model is paid if its first letter is from a to e. No rate that was tried is too high for it."""
    options = {"model": tiny.model_folder(), "reward_funcs": exact.starts_early, "train_dataset": tiny.prompts(256)}
    return Task(lambda: options | {"max_completion_length": 2}, exact.score, 8, 200, (1e-3,))


def made_sparse(task: Task) -> Task:
    """Only one row in eight can earn its reward. The score is still that of all rows."""
    options = task.options()
    rows, dense = options["train_dataset"], options["reward_funcs"]

    def sparse(earns: list[bool], **given: Any) -> list[float]:
        return [reward * can_earn for reward, can_earn in zip(dense(**given), earns, strict=True)]

    rows = rows.add_column("earns", [row % 8 == 0 for row in range(len(rows))])
    return replace(task, options=lambda: options | {"train_dataset": rows, "reward_funcs": sparse})


TASKS = {"addition": _addition, "letters": _letters, "SmolLM2": _smol}
