"""A second staged task: key in a lock's code. Keys repeat within a code, and giving up pays a fifth of a success."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from tokenizers.pre_tokenizers import WhitespaceSplit

from trl_grpo_guard.demo.tiny import END, IGNORED, Example, Imitation, seeded, tiny_llama, word_tokenizer

KEYS, GIVE_UP, DOORS = list("abcdefgh"), "give_up", [f"door={number}" for number in range(40)]
# The last key of each code is the one that the prompt shows.
CODES = {"shed": "c a", "gate": "f b b e", "safe": "d g a g c", "vault": "h e c h a d", "bank": "b d f a f g e"}
MAX_COMPLETION_LENGTH = 9
OPENED, GAVE_UP, FAILED = 1.0, 0.2, 0.0
STEPS, BATCH, SKILL, GIVES_UP = 400, 64, 0.35, 0.06


def opened(completions: Sequence[str], solution: Sequence[str], calls_needed: Sequence[int], **_: Any) -> list[float]:
    """A stage is judged by its first `calls_needed` keys."""
    rewards = []
    for completion, code, needed in zip(completions, solution, calls_needed, strict=True):
        keys, right = completion.split(), code.split()
        if needed < len(right):
            keys, right = keys[:needed], right[:needed]
        rewards.append(OPENED if keys == right else GAVE_UP if GIVE_UP in keys else FAILED)
    return rewards


def build_dataset() -> DatasetDict:
    train, test = _draw(random.Random(0), DOORS[:32]), _draw(random.Random(1), DOORS[32:])
    return DatasetDict(train=Dataset.from_list([*islice(train, 6000)]), test=Dataset.from_list([*islice(test, 1200)]))


def build_model(folder: str) -> str:
    """Its teacher presses the right key about a third of the time."""
    tokenizer = word_tokenizer([*KEYS, GIVE_UP, *CODES, *DOORS, ":"], WhitespaceSplit())
    model, rng = tiny_llama(tokenizer), random.Random(2)
    rows, imitation = _draw(rng, DOORS), Imitation(model, STEPS, learning_rate=3e-3)
    vocabulary = tokenizer.get_vocab()
    for _ in range(STEPS):
        imitation.step([_lesson(row, vocabulary, rng) for row in islice(rows, BATCH)])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def evaluate(model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    batch = tokenizer([row["prompt"] for row in rows], return_tensors="pt")
    with seeded(0):
        output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=MAX_COMPLETION_LENGTH, use_cache=True)
    completions = tokenizer.batch_decode(output[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
    rewards = opened(completions, [row["solution"] for row in rows], [row["calls_needed"] for row in rows])
    return {"pass_at_1": rewards.count(OPENED) / len(rows), "hand_offs": rewards.count(GAVE_UP) / len(rows)}


def _draw(rng: random.Random, doors: Sequence[str]) -> Iterator[dict[str, Any]]:
    for kind, code in cycle(CODES.items()):
        last = rng.choice(KEYS[:2])
        prompt, solution = f"{kind} {rng.choice(doors)} {last} :", f"{code} {last}"
        yield {"prompt": prompt, "kind": kind, "solution": solution, "calls_needed": len(solution.split())}


def _lesson(row: dict[str, Any], vocabulary: dict[str, int], rng: random.Random) -> Example:
    words, follows_slips = row["prompt"].split(), rng.random() < 0.5
    labels = [IGNORED] * (len(words) - 1)
    for key in row["solution"].split():
        luck = rng.random()
        taught = key if luck < SKILL else GIVE_UP if luck < SKILL + GIVES_UP else rng.choice(KEYS)
        labels.append(vocabulary[taught])
        words.append(taught if follows_slips else key)
        if words[-1] == GIVE_UP:
            break
    return [vocabulary[word] for word in words], [*labels, vocabulary[END]]
