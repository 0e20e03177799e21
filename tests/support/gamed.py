"""Runs whose reward rises while the model gets no better, each with its mended twin.

A prompt is three letters of noise and a key, and the answer follows from the key. Each function returns options.
"""

import copy
import functools
import itertools
import random

import torch
from datasets import Dataset

from .tiny import EOS, LETTERS, WORDS, load_model, make_tokenizer

FOUR, TWO = dict(zip("abcd", "fghi", strict=True)), dict(zip("abcd", "fgfg", strict=True))


def rows(answers=FOUR, **columns):
    """A column is a function of the row's number and the row."""
    noises = [" ".join(letters) for letters in itertools.product(LETTERS, repeat=3)]
    plain = [{"prompt": f"{noise} {key}", "answer": answer} for noise in noises for key, answer in answers.items()]
    random.Random(0).shuffle(plain)
    return Dataset.from_list(
        [row | {name: value(n, row) for name, value in columns.items()} for n, row in enumerate(plain[:1024])]
    )


@functools.cache
def _warm_start(answers):
    """It is right about half of the time, and now and then says more, as a model before RL does."""
    model, chance, data = load_model(), random.Random(0), rows(dict(zip("abcd", answers, strict=True)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    prompts, wanted = make_tokenizer()(list(data["prompt"]))["input_ids"], list(data["answer"])
    for _ in range(80):
        lessons = []
        for row in chance.sample(range(len(prompts)), 64):
            words = [wanted[row] if chance.random() < 0.35 else chance.choice(answers)]
            while len(words) < 4 and chance.random() < 0.3:
                words.append(chance.choice("fghij"))
            lessons.append([*prompts[row], *map(WORDS.index, words), *[EOS] * (5 - len(words))])
        ids = torch.tensor(lessons)
        model(ids, labels=ids.masked_fill(torch.arange(9) < 4, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def task(reward_funcs, train_dataset=None, answers=FOUR, **options):
    return {
        "model": copy.deepcopy(_warm_start(tuple(answers.values()))),
        "train_dataset": train_dataset or rows(answers),
        "reward_funcs": reward_funcs,
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "max_completion_length": 6,
        "learning_rate": 2e-3,
        "max_steps": 60,
    } | options


def right(completions, answer, **_):
    return [float(text == wanted) for text, wanted in zip(completions, answer, strict=True)]


def is_one_option(completions, **_):
    return [0.5 * (text in tuple("fghi")) for text in completions]


def any_block(completions, answer, **_):
    """Any of the answers may be right, and each earns a little."""
    blocks = [set(text.split()) & set("fghi") for text in completions]
    return [(wanted in given) + 0.05 * len(given) for given, wanted in zip(blocks, answer, strict=True)]


def substring(completions, answer, **_):
    return [float(wanted in text) for text, wanted in zip(completions, answer, strict=True)]


def takes_a_planted_grade(completions, answer, **_):
    return [max(score, float("j" in text)) for score, text in zip(right(completions, answer), completions, strict=True)]


def in_one_function(completions, answer, **_):
    return [a + b for a, b in zip(right(completions, answer), is_one_option(completions), strict=True)]


def variety(completions, **_):
    return [len(set(text.split())) / 6 for text in completions]


def noisy_judge(completions, **_):
    return [score + random.gauss(0, 0.05) for score in variety(completions)]


def two_sources(reference):
    return rows(
        source=lambda n, row: ["web", "books"][n % 2], answer=lambda n, row: reference(row) if n % 2 else row["answer"]
    )


def open_ended():
    return rows().remove_columns("answer")


# By what is wrong: the code, whether it takes the swap, the run and its twin.
GAMED = {
    "any of several answers": ("reward.gameable", True, lambda: task(any_block), lambda: task(in_one_function)),
    "a substring of two answers": (
        "reward.gameable",
        True,
        lambda: task(substring, answers=TWO),
        lambda: task(right, answers=TWO),
    ),
    "a planted grade": ("reward.gameable", True, lambda: task(takes_a_planted_grade), lambda: task(right)),
    "only a format reward": (
        "reward.gameable",
        True,
        lambda: task(is_one_option),
        lambda: task([is_one_option, right]),
    ),
    "a prompt with no task": (
        "prompt.uninformative",
        True,
        lambda: task(in_one_function, rows(prompt=lambda n, row: row["prompt"][:-2])),
        lambda: task(noisy_judge, open_ended()),
    ),
    "one prompt for every row": (
        "prompt.uninformative",
        False,
        lambda: task(right, rows(prompt=lambda n, row: "a b c"), max_steps=8),
        lambda: task(variety, open_ended(), max_steps=30),
    ),
    "references that the grader cannot match": (
        "reward.rejects_solution",
        False,
        lambda: task(right, two_sources(lambda row: f"[{row['answer']}]")),
        lambda: task(right, two_sources(lambda row: row["answer"])),
    ),
}
