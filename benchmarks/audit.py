"""The row audit: `python -m benchmarks.audit PART`.

time [GSM8K_FILE]      its CPU time against stock TRL's for the same rollouts; with the file, also on SmolLM2
memory                 its peak memory for more and more rows with long completions
verifiers GSM8K_FILE   broken and sound verifiers on those rows
"""

import json
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from tests.support.tiny import EOS, early_letters, make_trainer, model_folder, problems, prompts
from tests.support.verifiers import BROKEN, GAMEABLE, INCONSISTENT, REJECTS, SOUND
from trl_grpo_guard.rewards import gsm8k_accuracy

from .common import Table, build

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def gsm8k(path: str) -> Dataset:
    rows = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])


def generate(stock: Any, rows: int) -> None:
    """The audit's own rows and seeds through stock TRL, which gives the same rollouts."""
    size, dataset = stock.num_generations, stock.train_dataset
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(stock.args.seed))[:rows].tolist()
    groups = stock.args.generation_batch_size // size
    stock.model.train()
    for start in range(0, rows, groups):
        torch.manual_seed(stock.args.seed + start)
        batch = [dataset[row] for row in order[start : start + groups]]
        stock._generate_and_score_completions([dict(row) for row in batch for _ in range(size)])


def seconds(work: Any) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def time_it(path: str | None = None) -> None:
    small = {
        "model": model_folder(hidden_size=256, intermediate_size=1024, num_hidden_layers=4),
        "reward_funcs": early_letters,
        "train_dataset": prompts(1024, answer=str),
        "max_completion_length": 32,
    }
    cases = [("4 layers of width 256", small, 128, 3)]
    if path:
        real = {"model": SMOL, "reward_funcs": gsm8k_accuracy, "train_dataset": gsm8k(path)}
        cases.append(("SmolLM2-135M", real | {"max_completion_length": 32, "num_generations": 4}, 32, 1))
    table = Table("audit-time", "Model", "Rows", "Stock TRL, s", "The audit, s", "Ratio")
    for name, options, rows, repeats in cases:
        with tempfile.TemporaryDirectory() as folder:
            options = {"num_generations": 8, "output_dir": folder} | options
            options["per_device_train_batch_size"] = 2 * options["num_generations"]
            stock, guarded = build(stock=True, **options), build(**options)
            generate(stock, 2)  # The first call is slow.
            pairs = [
                (seconds(lambda: generate(stock, rows)), seconds(lambda: guarded.diagnose(rows, "answer")))  # noqa: B023
                for _ in range(repeats)
            ]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        table.add(name, rows, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}", pairs=pairs)


def memory() -> None:
    def talk(prompts: list[str], trainer: Any) -> dict[str, Any]:
        ids = [[*torch.randint(9, 19, (4,)).tolist() * 50, EOS] for _ in prompts]
        return {"prompt_ids": [[9]] * len(prompts), "completion_ids": ids, "logprobs": None}

    table = Table("audit-memory", "Rows", "Text of their rollouts, MB", "Peak of Python's memory, MB")
    for rows in (64, 256, 1024):
        dataset = prompts(rows).map(lambda row: {"prompt": row["prompt"] + " b" * 10_000})
        with tempfile.TemporaryDirectory() as folder:
            trainer = make_trainer(folder, train_dataset=dataset, rollout_func=talk, max_completion_length=201)
            tracemalloc.start()
            trainer.diagnose(rows=rows)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        table.add(rows, f"{rows * 4 * 20_400 / 1e6:.0f}", f"{peak / 1e6:.1f}")


def verifiers(path: str, seeds: int = 5) -> None:
    """Each seed probes other rows. The probes are made up, so any model will do."""
    table = Table("verifiers", "Verifier", "Expected", f"Seeds of {seeds} with that result", "Found")
    dataset = gsm8k(path)
    for name, (reward, expected) in (BROKEN | {name: (reward, None) for name, reward in SOUND.items()}).items():
        found = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                options = {"max_completion_length": 1, "per_device_train_batch_size": 64, "seed": seed}
                trainer = make_trainer(folder, reward_funcs=reward, train_dataset=dataset, **options)
                found.append(problems(trainer.diagnose(16, "answer")) & {GAMEABLE, INCONSISTENT, REJECTS})
        right = sum(expected in codes if expected else not codes for codes in found)
        table.add(name, expected or "silence", right, ", ".join(sorted(set().union(*found))) or "none")


if __name__ == "__main__":
    parts: dict[str, Any] = {"time": time_it, "memory": memory, "verifiers": verifiers}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
