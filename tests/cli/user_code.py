"""What a user's recipe might name."""

from pathlib import Path

from datasets import Dataset, DatasetDict
from tokenizers.decoders import Fuse
from tokenizers.pre_tokenizers import Split

from trl_grpo_guard.demo.tiny import tiny_llama, word_tokenizer


def untrained_model(folder):
    tokenizer = word_tokenizer(list("0123456789+="), Split("", "isolated"), Fuse())
    tiny_llama(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with Path(folder, "builds.txt").open("a") as file:
        file.write("built\n")
    return folder


def sums(rows=16):
    def split(first):
        return Dataset.from_list([{"prompt": f"{first}+{n}=", "answer": str(first + n)} for n in range(rows)])

    return DatasetDict(train=split(1), test=split(2))


def digit_share(completions, answer, **kwargs):
    print("A reward that prints.")
    return [sum(map(str.isdigit, text)) / 4 for text in completions]


def failing(completions, **kwargs):
    raise ValueError("a bug in the user's reward")


def takes_no_kwargs(completions):
    return [0.0] * len(completions)


def needs_banned(completions, banned, **kwargs):
    return [word in text for text, word in zip(completions, banned, strict=True)]


def step_length(step, earlier, **row):
    return float(len(step))


def echo(**arguments):
    return lambda *args, **kwargs: arguments


class Shop:
    def __init__(self, stock=0):
        self.stock = stock

    def reset(self, answer, **row):
        return None


class Till:
    def reset(self, customer, **row):
        return None
