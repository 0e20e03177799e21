"""A second staged task: key in a lock's code. Keys repeat within a code, and giving up pays part of a success."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from tokenizers.pre_tokenizers import WhitespaceSplit

from trl_grpo_guard.demo.tiny import END, IGNORED, Example, Imitation, seeded, tiny_llama, word_tokenizer

KEYS, GIVE_UP, DOORS = list("abcdefgh"), "give_up", [f"door={number}" for number in range(40)]
OPENED, FAILED = 1.0, 0.0
STEPS, BATCH = 400, 64


@dataclass(frozen=True)
class Locks:
    """Attributes:
    codes: By kind of lock. One more key follows each, which the prompt shows.
    skill: How often the warm start's teacher knows the right key. `gives_up` is how often it gives up.
    consolation: What giving up earns.
    """

    codes: dict[str, str]
    skill: float
    gives_up: float
    consolation: float
    max_completion_length: int = 9

    def opened(
        self, completions: Sequence[str], solution: Sequence[str], calls_needed: Sequence[int], **_: Any
    ) -> list[float]:
        """A stage is judged by its first `calls_needed` keys."""
        rewards = []
        for completion, code, needed in zip(completions, solution, calls_needed, strict=True):
            keys, right = completion.split(), code.split()
            if needed < len(right):
                keys, right = keys[:needed], right[:needed]
            rewards.append(OPENED if keys == right else self.consolation if GIVE_UP in keys else FAILED)
        return rewards

    def build_dataset(self) -> DatasetDict:
        train, test = self._draw(random.Random(0), DOORS[:32]), self._draw(random.Random(1), DOORS[32:])
        return DatasetDict(
            train=Dataset.from_list([*islice(train, 6000)]), test=Dataset.from_list([*islice(test, 1200)])
        )

    def build_model(self, folder: str) -> str:
        tokenizer = word_tokenizer([*KEYS, GIVE_UP, *self.codes, *DOORS, ":"], WhitespaceSplit())
        model, rng = tiny_llama(tokenizer), random.Random(2)
        rows, imitation = self._draw(rng, DOORS), Imitation(model, STEPS, learning_rate=3e-3)
        vocabulary = tokenizer.get_vocab()
        for _ in range(STEPS):
            imitation.step([self._lesson(row, vocabulary, rng) for row in islice(rows, BATCH)])
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    @torch.no_grad()
    def evaluate(self, model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]]) -> dict[str, float]:
        batch = tokenizer([row["prompt"] for row in rows], return_tensors="pt")
        longest = self.max_completion_length
        with seeded(0):
            output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=longest, use_cache=True)
        completions = tokenizer.batch_decode(output[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
        rewards = self.opened(completions, [row["solution"] for row in rows], [row["calls_needed"] for row in rows])
        hand_offs = rewards.count(self.consolation)
        return {"pass_at_1": rewards.count(OPENED) / len(rows), "hand_offs": hand_offs / len(rows)}

    def _draw(self, rng: random.Random, doors: Sequence[str]) -> Iterator[dict[str, Any]]:
        for kind, code in cycle(self.codes.items()):
            last = rng.choice(KEYS[:2])
            prompt, solution = f"{kind} {rng.choice(doors)} {last} :", f"{code} {last}"
            yield {"prompt": prompt, "kind": kind, "solution": solution, "calls_needed": len(solution.split())}

    def _lesson(self, row: dict[str, Any], vocabulary: dict[str, int], rng: random.Random) -> Example:
        words, follows_slips = row["prompt"].split(), rng.random() < 0.5
        labels = [IGNORED] * (len(words) - 1)
        for key in row["solution"].split():
            luck = rng.random()
            taught = key if luck < self.skill else GIVE_UP if luck < self.skill + self.gives_up else rng.choice(KEYS)
            labels.append(vocabulary[taught])
            words.append(taught if follows_slips else key)
            if words[-1] == GIVE_UP:
                break
        return [vocabulary[word] for word in words], [*labels, vocabulary[END]]


USUAL = Locks(
    {"shed": "c a", "gate": "f b b e", "safe": "d g a g c", "vault": "h e c h a d", "bank": "b d f a f g e"},
    skill=0.35,
    gives_up=0.06,
    consolation=0.2,
)
# The codes start alike, and giving up is as likely as the right key.
HARD = Locks(
    {"shed": "c a d", "gate": "c b b e", "safe": "c g a g c", "vault": "c b c h a d", "bank": "c a f a f g e"},
    skill=0.12,
    gives_up=0.2,
    consolation=0.3,
)
