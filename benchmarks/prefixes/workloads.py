"""Prompts built from GSM8K (Cobbe et al., 2021; MIT licence), and the model and batch that they are timed with."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config
from transformers.utils import get_json_schema
from trl import GRPOConfig

from trl_grpo_guard.demo.tiny import seeded

from ..common import MODELS, ON_CUDA

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("label", "context", "few-shot", "maths", "agent", "maths-tied")
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient_checkpointing"
)
_TOOLS = {
    "find_order": "Look up an order, with its items, its payment and its state.",
    "track_parcel": "Ask the carrier where the parcel of an order is now.",
    "refund": "Pay an order back to the card that it was paid with.",
    "cancel_order": "Cancel an order that has not been sent yet.",
    "resend": "Send the items of an order again, at no cost.",
    "escalate": "Hand the ticket to a person, with what is known so far.",
}


@dataclass
class Workload:
    system: str
    questions: list[str]
    new_tokens: int
    half_tied: bool = False


def workload(name: str, gsm8k: Path, start: int) -> Workload:
    """Its prompts are the 64 rows from `start`."""
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    questions, chance = [row["question"] for row in rows[start : start + 64]], random.Random(start)
    examples = "\n\n".join(f"Q: {row['question']}\nA: {row['answer']}" for row in rows[:3])
    passages = ["\n".join(row["question"] for row in chance.sample(rows, 7)) for _ in questions]
    tickets = [f"Order {chance.randrange(10**6)} has not come, and I have waited {days} days." for days in range(9, 73)]
    stepwise = "Solve the problem step by step. End with '#### ' and the number."
    topic = "Say only 'money' or 'other' for the topic of a problem such as these."
    return {
        "label": Workload(f"{topic}\n\n{examples}", questions, 6),
        "context": Workload("Answer from the passages.", [f"{text}\nWho is named first?" for text in passages], 24),
        "few-shot": Workload(f"Solve problems like these.\n\n{examples}", questions, 96),
        "maths": Workload(stepwise, questions, 160),
        "agent": Workload(
            f"Help the customer. Reply with one call of these tools, as JSON.\n{_schemas()}", tickets, 48
        ),
        "maths-tied": Workload(stepwise, questions, 160, half_tied=True),
    }[name]


def _schemas() -> str:
    """SmolLM2's chat template has no place for tools, so they go into the system prompt, where others put them."""

    def tool(order_id: int, note: str) -> None:
        """A tool.

        Args:
            order_id: The number of the order, as the customer gives it.
            note: One sentence for the ticket's history.
        """

    schema = get_json_schema(tool)["function"]
    return "\n".join(json.dumps(schema | {"name": name, "description": text}) for name, text in _TOOLS.items())


def arbitrary(completion_ids: list[list[int]], ties: list[bool], **_: Any) -> list[float]:
    return [0.0 if tied else sum(ids) % 7 / 6 for ids, tied in zip(completion_ids, ties, strict=True)]


def options_for(work: Workload, micro_batch: int, beta: float, dtype: str) -> dict[str, Any]:
    """LoRA and activation checkpointing. A step has 2 groups of 8 on a CPU, and 8 groups on a GPU."""
    rows = [
        {
            "prompt": [{"role": "system", "content": work.system}, {"role": "user", "content": question}],
            "ties": work.half_tied and index % 2 == 1,
        }
        for index, question in enumerate(work.questions)
    ]
    return {
        "model": _random_1_5b() if ON_CUDA else SMOL,
        "model_init_kwargs": {"dtype": dtype},
        "bf16": dtype == "bfloat16",
        "peft_config": LoraConfig(r=8, target_modules="all-linear"),
        "train_dataset": Dataset.from_list(rows),
        "shuffle_dataset": False,
        "reward_funcs": arbitrary,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": (64 if ON_CUDA else 16) // micro_batch,
        "max_completion_length": work.new_tokens,
        "beta": beta,
        CHECKPOINTING: True,
    }


@cache
def _random_1_5b() -> str:
    """The shape of Qwen2.5-1.5B, with SmolLM2's tokenizer."""
    folder = MODELS / "random-1.5b"
    if not (folder / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(SMOL)
        sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
        heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
        config = Qwen2Config(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes, **heads)
        with seeded(0):
            AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)
