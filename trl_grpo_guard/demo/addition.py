"""Adding two integers: mixed difficulty, a 0/1 reward and no trap."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

from datasets import Dataset, DatasetDict
from tokenizers.decoders import Fuse
from tokenizers.pre_tokenizers import Split
from transformers import PreTrainedTokenizerFast

from .tiny import END, IGNORED, Example, warm_start, word_tokenizer

# A sum's difficulty is its number of carries.
DIFFICULTIES = ("no carry", "one carry", "two carries", "three carries")
TRAIN_ROWS, TEST_ROWS = 18_000, 900
MAX_COMPLETION_LENGTH = 5

WARM_START_STEPS, WARM_START_BATCH = 1500, 64
FORGETS_CARRY = 0.6


def correct_sum(completions: Sequence[str], solution: Sequence[str], **_: Any) -> list[float]:
    """1 for exactly the right digits, else 0."""
    return [float(completion.strip() == right) for completion, right in zip(completions, solution, strict=True)]


def build_dataset() -> DatasetDict:
    """Sums with the columns `prompt`, `solution` and `difficulty`. No prompt occurs twice."""
    rows = list(islice(_distinct_sums(), TEST_ROWS + TRAIN_ROWS))
    return DatasetDict(train=Dataset.from_list(rows[TEST_ROWS:]), test=Dataset.from_list(rows[:TEST_ROWS]))


def build_model(folder: str) -> str:
    """Warm-start a model, save it with its tokenizer in `folder`, and return `folder`.

    Its teacher often forgets to carry. So it gets sums with no carry right, and those with three nearly always wrong.
    """
    tokenizer = word_tokenizer(list("0123456789+="), Split("", "isolated"), Fuse())
    held_out = {row["prompt"] for row in islice(_distinct_sums(), TEST_ROWS)}
    rng = random.Random(1)
    drawn = (_draw_sum(rng, FORGETS_CARRY) for _ in count())
    lessons = (row for row in drawn if row["prompt"] not in held_out)

    def next_batch() -> list[Example]:
        return as_examples(tokenizer, list(islice(lessons, WARM_START_BATCH)))

    return warm_start(folder, tokenizer, WARM_START_STEPS, next_batch)


def _draw_sum(rng: random.Random, forgets_carry: float = 0.0) -> dict[str, str]:
    first, second = rng.randrange(100, 1000), rng.randrange(100, 1000)
    total, carry, carries = 0, 0, 0
    for place in (1, 10, 100):
        carry, digit = divmod(first // place % 10 + second // place % 10 + carry, 10)
        if rng.random() < forgets_carry:
            carry = 0
        total += digit * place
        carries += carry
    solution = f"{total + carry * 1000:04}"
    return {"prompt": f"{first}+{second}=", "solution": solution, "difficulty": DIFFICULTIES[carries]}


def _distinct_sums() -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    seen = set()
    while True:
        row = _draw_sum(rng)
        if row["prompt"] not in seen:
            seen.add(row["prompt"])
            yield row


def as_examples(tokenizer: PreTrainedTokenizerFast, rows: Sequence[dict[str, str]]) -> list[Example]:
    vocabulary = tokenizer.get_vocab()
    examples = []
    for row in rows:
        ids = [vocabulary[token] for token in (*row["prompt"], *row["solution"], END)]
        asked = len(row["prompt"])
        examples.append((ids[:-1], [IGNORED] * (asked - 1) + ids[asked:]))
    return examples
