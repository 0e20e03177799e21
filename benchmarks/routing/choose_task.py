"""Chooses the real model's task, before any training: `python -m benchmarks.routing.choose_task`.

The candidates are reasoning-gym's tasks that fit a CPU (by default under 50 tokens a question and 12 an answer), and
whose curriculum counts the terms, words or letters to work through. That count is the size. All else is at its easiest.
The rule: take the task that the model does best at its smallest size, among those where one of the next four sizes is
under 0.10. The first such size is the real task, and the smaller ones are its stages.
"""

from dataclasses import replace

import torch
from reasoning_gym.factory import DATASETS, create_curriculum
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..common import Table

MODEL, ROWS, SIZES = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 5
# The name of the size in the task's config, and its smallest value.
CANDIDATES = {
    "basic_arithmetic": ("terms", 2),
    "chain_sum": ("terms", 2),
    "decimal_chain_sum": ("terms", 2),
    "gcd": ("numbers", 2),
    "lcm": ("numbers", 2),
    "letter_counting": ("words", 2),
    "products": ("terms", 2),
    "sentence_reordering": ("words_in_sentence", 3),
    "simple_equations": ("terms", 2),
    "spell_backward": ("word_len", 3),
    "word_sequence_reversal": ("words", 2),
}


@torch.no_grad()
def chance(model, tokenizer, rows) -> float:
    """Of writing the answer and then ending the line."""
    answers = [tokenizer.encode(f" {row['answer']}") for row in rows]
    ids = [tokenizer.encode(f"{row['question'].rstrip()}\nAnswer:") + a for row, a in zip(rows, answers, strict=True)]
    batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
    chances = model(**batch, logits_to_keep=max(map(len, answers)) + 1).logits.float().softmax(dim=-1)
    ends = [tokenizer.eos_token_id, *tokenizer.encode("\n"), *tokenizer.encode("\n\n")]
    return sum(
        float(row[-len(answer) - 1 : -1].gather(1, torch.tensor(answer)[:, None]).prod() * row[-1, ends].sum())
        for row, answer in zip(chances, answers, strict=True)
    ) / len(rows)


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    table = Table("routing-task-choice", "Task", "Smallest size", "pass@1 by size")
    for name, (knob, smallest) in CANDIDATES.items():
        easiest, scores = create_curriculum(name).generate_configuration(), []
        for size in range(smallest, smallest + SIZES):
            config = replace(easiest, seed=0, size=ROWS, **{f"min_{knob}": size, f"max_{knob}": size})
            scores.append(chance(model, tokenizer, list(DATASETS[name][0](config))))
            if size > smallest and scores[-1] < 0.1:
                break
        table.add(name, smallest, ", ".join(f"{score:.3f}" for score in scores))
