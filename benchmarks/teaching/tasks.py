"""Three tasks on which SmolLM2-135M-Instruct gets nowhere, or gets stuck. Each row has a `solution`."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from recipes import triage_parts
from trl_grpo_guard.monitor import storage

from ..common import RESULTS

POLICY = """You settle after-sales tickets. Reply with the steps only, separated by commas. Start with find and the \
order number.
Cancellation: find, cancel, refund.
New address: find, verify, update, notify.
Damaged item: find, photo, remedy, notify.
Lost parcel: find, track, claim, remedy, notify.
Partial delivery: find, track, split, hold, remedy, notify.
The remedy is reship if the item is in stock, and refund if it is sold out."""
# By the steps that follow "find", what customers write.
TICKETS = {
    "cancel, refund": [
        "Please cancel the {}.",
        "I no longer want the {}.",
        "Stop my order of the {}, I changed my mind.",
    ],
    "verify, update, notify": [
        "I have moved, send the {} to my new flat.",
        "The address for my {} is wrong.",
        "Deliver the {} to my office instead.",
    ],
    "photo, {}, notify": ["My {} arrived broken.", "There is a big crack in the {}.", "The {} was smashed in the box."],
    "track, claim, {}, notify": [
        "My {} never came.",
        "It has been a month and there is no sign of the {}.",
        "The courier lost my {}.",
    ],
    "track, split, hold, {}, notify": [
        "Only half of it came, the {} is missing.",
        "I got everything except the {}.",
        "One box of two arrived, without the {}.",
    ],
}
ITEMS = [
    "lamp",
    "kettle",
    "chair",
    "mirror",
    "printer",
    "vase",
    "monitor",
    "toaster",
    "desk",
    "speaker",
    "blender",
    "clock",
]
TEST_ROWS = 128
OUT_OF_REACH = 0.08


@dataclass
class Task:
    """`success` is the reward that is scored on the held-out rows. `settings` are the same for every arm."""

    train: Dataset
    test: Dataset
    rewards: list[Callable[..., list[float]]]
    success: Callable[..., list[float]]
    seconds: float  # of processor time for each run
    settings: dict[str, Any]


def _split(rows: list[dict[str, Any]], most: int) -> tuple[Dataset, Dataset]:
    """No prompt comes twice, so none that is held out is trained on."""
    distinct = list({str(row["prompt"]): row for row in rows}.values())
    return Dataset.from_list(distinct[TEST_ROWS:][:most]), Dataset.from_list(distinct[:TEST_ROWS])


def _ticket(chance: random.Random) -> dict[str, Any]:
    steps, order, is_stocked = chance.choice(list(TICKETS)), chance.randrange(10, 100), chance.random() < 0.5
    complaint = chance.choice(TICKETS[steps]).format(chance.choice(ITEMS))
    text = f"Order {order} ({'in stock' if is_stocked else 'sold out'}): {complaint}"
    solution = f"find {order}, {steps.format('reship' if is_stocked else 'refund')}"
    prompt = [{"role": "system", "content": POLICY}, {"role": "user", "content": text}]
    return {"prompt": prompt, "answer": solution, "solution": solution}


def settled(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    def words(text: str) -> list[str]:
        return re.findall(r"[a-z]+|\d+", text.lower())

    return [float(words(each[0]["content"]) == words(right)) for each, right in zip(completions, answer, strict=True)]


def after_sales() -> Task:
    chance = random.Random(0)
    train, test = _split([_ticket(chance) for _ in range(2400)], most=2000)
    settings = {"num_generations": 8, "max_completion_length": 22}
    return Task(train, test, [settled], settled, 180, settings)


def triage() -> Task:
    """As in `recipes/smollm2_triage.yaml`."""
    dataset = triage_parts.build_dataset()
    rewards = [triage_parts.json_format, triage_parts.queue_correct, triage_parts.order_correct]
    settings = {"num_generations": 4, "max_completion_length": 15}
    settings |= {"reward_weights": [0.5, 1.0, 0.5], "success_reward": "queue_correct"}
    return Task(dataset["train"], dataset["test"], rewards, triage_parts.queue_correct, 100, settings)


def from_reasoning_gym() -> Task:
    """Of the tasks that `routing.choose_task` measured, the first by name that starts under 0.08 at its easiest."""
    from reasoning_gym.factory import DATASETS, create_curriculum

    measured = storage.read_lines(RESULTS / "routing-task-choice.jsonl")
    name = min(row["Task"] for row in measured if float(row["pass@1 by size"].split(",")[0]) < OUT_OF_REACH)
    config = create_curriculum(name).generate_configuration()
    config.seed, config.size = 0, 6000
    entries = DATASETS[name][0](config)

    def correct(completions: list[str], answer: list[str], **_: Any) -> list[float]:
        lines = [text.partition("\n")[0].strip() for text in completions]
        return [
            float(entries.score_answer(line, {"answer": right}) == 1) for line, right in zip(lines, answer, strict=True)
        ]

    rows = [
        {"prompt": f"{each['question'].rstrip()}\nAnswer:", "answer": each["answer"], "solution": f" {each['answer']}"}
        for each in entries
    ]
    settings = {"num_generations": 8, "max_completion_length": 6}
    return Task(*_split(rows, most=2000), [correct], correct, 25, settings)


TASKS = {"after-sales": after_sales, "triage": triage, "reasoning-gym": from_reasoning_gym}
