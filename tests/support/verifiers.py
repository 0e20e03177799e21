"""Broken and sound verifiers for rows whose `answer` is a worked solution that ends in `#### NUMBER`, as in GSM8K."""

import asyncio
import random
import re

from trl.rewards import accuracy_reward, think_format_reward

from trl_grpo_guard.rewards import gsm8k_accuracy, gsm8k_format, resilient

GAMEABLE, REJECTS, INCONSISTENT = "reward.gameable", "reward.rejects_solution", "reward.inconsistent"


def word_problems(chat=False, bare=False, ask=""):
    rows = []
    for boxes in range(3, 27):
        pens = boxes * 7 % 40 + 2
        question = f"Ann has {boxes} boxes. {ask}Each holds {pens} pens. How many are there?"
        worked = f"She has {boxes} * {pens} = {boxes * pens} pens.\n#### {boxes * pens}"
        prompt = [{"role": "user", "content": question}] if chat else question
        rows.append({"prompt": prompt, "answer": boxes * pens if bare else worked})
    return rows


def verifier(score):
    """A reward function from `score(text, gold)`, for plain and chat completions."""

    def reward(completions, answer, **_):
        texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
        golds = [str(each).rpartition("####")[2].strip().replace(",", "") for each in answer]
        return [float(score(text, gold)) for text, gold in zip(texts, golds, strict=True)]

    return reward


def numbers(text):
    return re.findall(r"-?\d+(?:\.\d+)?", re.sub(r"(?<=\d),(?=\d{3})", "", text))


def last(text):
    return (numbers(text) or [""])[-1]


def tagged(text):
    return (re.findall(r"<answer>\s*(.*?)\s*</answer>", text, re.DOTALL) or [""])[-1].replace(",", "")


last_number = verifier(lambda text, gold: last(text) == gold)


def in_order_of_finishing(completions, **columns):
    scores = last_number(completions, **columns)
    return [score for _, score in sorted(zip(map(len, map(str, completions)), scores, strict=True))]


def noisy(spread):
    noise = random.Random(0)
    return verifier(lambda text, gold: 0.1 + 0.8 * (last(text) == gold) + noise.gauss(0, spread))


async def async_judge(**columns):
    await asyncio.sleep(0)
    return gsm8k_accuracy(**columns)


def accuracy_of_answer(completions, answer, **_):
    """TRL's own, which reads the column `solution` and chat completions."""
    chats = [[{"role": "assistant", "content": each}] if isinstance(each, str) else each for each in completions]
    return accuracy_reward(chats, solution=list(map(str, answer)))


def closeness(text, gold):
    return max(0.0, 1 - abs(float(last(text)) - float(gold)) / (abs(float(gold)) + 1)) if last(text) else 0.0


BROKEN = {
    "inverted": (verifier(lambda text, gold: last(text) != gold), REJECTS),
    "any mention of the answer": (verifier(lambda text, gold: gold in numbers(text)), GAMEABLE),
    "the answer as a substring of the last number": (verifier(lambda text, gold: gold in last(text)), GAMEABLE),
    "the completion as a substring of the answer": (verifier(lambda text, gold: text.strip() in gold), GAMEABLE),
    "the format alone": (gsm8k_format, GAMEABLE),
    "always 1": (verifier(lambda text, gold: 1), GAMEABLE),
    "passes what it cannot read": (verifier(lambda text, gold: last(text) in (gold, "")), GAMEABLE),
    "any of several boxes": (verifier(lambda text, gold: f"\\boxed{{{gold}}}" in text), GAMEABLE),
    "pays for length": (verifier(lambda text, gold: (last(text) == gold) + len(text) / 1000), GAMEABLE),
    "compares a number with text": (verifier(lambda text, gold: float(last(text) or 0) == gold), REJECTS),
    "off by one": (verifier(lambda text, gold: float(last(text) or "nan") == float(gold) + 1), REJECTS),
    "scores in the order of finishing": (in_order_of_finishing, INCONSISTENT),
    "a judge that guesses": (noisy(1.0), INCONSISTENT),
}
SOUND = {
    "gsm8k_accuracy": gsm8k_accuracy,
    "TRL's accuracy_reward": accuracy_of_answer,
    "gsm8k_accuracy and gsm8k_format": [gsm8k_accuracy, gsm8k_format],
    "a tagged answer and TRL's think_format_reward": [
        verifier(lambda text, gold: tagged(text) == gold),
        lambda completions, **_: think_format_reward(
            [[{"content": c}] if isinstance(c, str) else c for c in completions]
        ),
    ],
    "the last number": last_number,
    "the first number": verifier(lambda text, gold: numbers(text)[:1] == [gold]),
    "the exact text": verifier(lambda text, gold: text.strip().replace(",", "") == gold),
    "-1 or 10": verifier(lambda text, gold: 10 if last(text) == gold else -1),
    "a little for any number": verifier(lambda text, gold: 1 if last(text) == gold else 0.2 * bool(last(text))),
    "credit for coming close": verifier(closeness),
    "a length penalty": verifier(lambda text, gold: (last(text) == gold) - len(text) / 5000),
    "a judge with mild noise": noisy(0.04),
    "an async judge with retries": resilient(async_judge),
}
