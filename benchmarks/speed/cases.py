"""The models and batches that are timed. Completions have a fixed length, so that both sides do the same work."""

import random
from functools import cache
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import LlamaConfig, LlamaForCausalLM

from trl_grpo_guard.demo.tiny import seeded, word_tokenizer

from ..common import MODELS

WORDS = [f"w{number}" for number in range(997)]


def varied(completion_ids: list[list[int]], dead: list[bool], **_: Any) -> list[float]:
    return [0.0 if tied else float(sum(ids) % 10) / 9 for ids, tied in zip(completion_ids, dead, strict=True)]


def prompts(length: int, half_dead: bool = False) -> Dataset:
    chance, rows = random.Random(0), range(4096)
    texts = [" ".join(chance.choices(WORDS, k=length)) for _ in rows]
    return Dataset.from_dict({"prompt": texts, "dead": [half_dead and row % 2 == 1 for row in rows]})


@cache
def llama(width: int, layers: int, vocabulary: int) -> str:
    folder = MODELS / f"llama-{width}-{layers}-{vocabulary}"
    if not (folder / "tokenizer.json").exists():
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        with seeded(0):
            config = LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, pad_token_id=0, eos_token_id=1, **sizes)
            LlamaForCausalLM(config).save_pretrained(folder)
        word_tokenizer([f"w{number}" for number in range(vocabulary - 3)], WhitespaceSplit()).save_pretrained(folder)
    return str(folder)


def _batch(rollouts: int, group: int, prompt: int, completion: int, half_dead: bool = False) -> dict[str, Any]:
    return {
        "reward_funcs": varied,
        "train_dataset": prompts(prompt, half_dead),
        "shuffle_dataset": False,
        "per_device_train_batch_size": rollouts,
        "num_generations": group,
        "max_completion_length": completion,
        "generation_kwargs": {"eos_token_id": -1},
        "beta": 0.04,
    }


def smol_lora() -> dict[str, Any]:
    adapter = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "peft_config": adapter} | _batch(8, 4, 6, 24)


def small(half_dead: bool = False) -> dict[str, Any]:
    """3.9M parameters."""
    return {"model": llama(256, 4, 1000)} | _batch(32, 8, 32, 32, half_dead)


def wide_vocabulary() -> dict[str, Any]:
    return {"model": llama(64, 2, 150_000)} | _batch(4, 4, 8, 512)


def tiniest() -> dict[str, Any]:
    return {"model": llama(16, 1, 1000)} | _batch(8, 4, 2, 3, half_dead=True)


def two_layers(width: int, prompt: int) -> dict[str, Any]:
    return {"model": llama(width, 2, 1000)} | _batch(64, 8, prompt, 8)


def nothing_to_share() -> dict[str, Any]:
    """Prompts of one token."""
    return {"model": llama(256, 4, 1000)} | _batch(8, 2, 1, 32)
