"""Arithmetic for a real model. No prompt occurs twice."""

import operator
import random
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETION_LENGTH = 6  # five digits, and what ends the number

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# The operation, and the digits of its two numbers.
FORMS = {
    "mixed": [
        *((sign, *digits) for sign in "+-" for digits in ((2, 1), (2, 2), (3, 2), (3, 3), (4, 4))),
        *(("*", *digits) for digits in ((2, 1), (2, 2), (3, 1), (3, 2), (4, 1))),
    ],
    "alike": [("-", 3, 2)],
}


def load() -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return {"model": model, "processing_class": AutoTokenizer.from_pretrained(MODEL, padding_side="left")}


def draw_sums(forms: str, count: int) -> list[dict[str, str]]:
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        sign, *digits = rng.choice(FORMS[forms])
        first, second = sorted((rng.randrange(10 ** (size - 1), 10**size) for size in digits), reverse=True)
        prompt = f"Calculate: {first} {sign} {second} = "
        rows[prompt] = {"prompt": prompt, "solution": str(_OPERATIONS[sign](first, second))}
    shuffled = list(rows.values())
    rng.shuffle(shuffled)
    return shuffled


def right_number(completions: Sequence[str], solution: Sequence[str], **_: Any) -> list[float]:
    return [float(re.split(r"\D", text)[0] == right) for text, right in zip(completions, solution, strict=True)]


@torch.no_grad()
def mean_chance(model: Any, tokenizer: Any, rows: Sequence[dict[str, str]]) -> float:
    """The probability of sampling the right digits and then no further one: pass@1 with no sampling noise."""
    digits, total = tokenizer.convert_tokens_to_ids(list("0123456789")), 0.0
    for start in range(0, len(rows), 32):
        some = rows[start : start + 32]
        batch = tokenizer([row["prompt"] + row["solution"] for row in some], padding=True, return_tensors="pt")
        chances = model(**batch, logits_to_keep=COMPLETION_LENGTH, use_cache=False).logits.softmax(dim=-1)
        for row, ids, chance in zip(some, batch["input_ids"], chances, strict=True):
            size = len(row["solution"])
            total += float(chance[-size - 1 : -1].gather(1, ids[-size:, None]).prod() * (1 - chance[-1, digits].sum()))
    return total / len(rows)
