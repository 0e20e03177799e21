"""`python -m benchmarks.teaching [TASK ...]` makes the runs that are not stored yet, and prints the table."""

import argparse
from itertools import product
from typing import Any

import torch

from trl_grpo_guard.monitor import storage

from ..common import RESULTS, SCRATCH
from .arms import fine_tune, new_trainer, pass_at_1, train_for, with_solutions
from .tasks import TASKS, Task

PATH = RESULTS / "teaching.jsonl"
SEEDS = (1, 2)  # The rule for what is taught was settled on seed 0.
SHARES = (1.0, 0.1)  # of the rows that have a solution
SWITCHES = (0.5, 0.75, 1.0)  # the share of the time that goes to SFT
RATE_AFTER_SFT = 1e-4  # At the rate of the other arms, GRPO undid much of the SFT.


def stored(**key: Any) -> list[dict[str, Any]]:
    runs = storage.read_lines(PATH) if PATH.exists() else []
    return [run for run in runs if all(run.get(name) == value for name, value in key.items())]


def store(key: dict[str, Any], trainer: Any, task: Task, **figures: Any) -> None:
    run = key | {"pass_at_1": pass_at_1(trainer, task)} | figures
    storage.write_lines(PATH, [*stored(), run])
    print(run, flush=True)


def run_untrained(task: Task, key: dict[str, Any]) -> None:
    store(key, new_trainer(task, 0), task)


def run_teaching(task: Task, key: dict[str, Any]) -> None:
    rows = with_solutions(task.train, key["share"])
    trainer = new_trainer(task, key["seed"], train_dataset=rows, group_routing=True, solution_column="solution")
    store(key, trainer, task, **train_for(trainer, task.seconds))


def run_stock(task: Task, key: dict[str, Any]) -> None:
    trainer = new_trainer(task, key["seed"])
    store(key, trainer, task, **train_for(trainer, task.seconds))


def run_sft_then_grpo(task: Task, key: dict[str, Any]) -> None:
    """One SFT run serves all the switches."""
    path = SCRATCH / "teaching" / "{task}-{share}-{seed}.pt".format(**key)
    if not path.exists():
        rows, times = with_solutions(task.train, key["share"]), [switch * task.seconds for switch in SWITCHES]
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(list(fine_tune(new_trainer(task, key["seed"]), rows, times)), path)
    steps, adapter = torch.load(path)[SWITCHES.index(key["switch"])]
    trainer = new_trainer(task, key["seed"], adapter, learning_rate=RATE_AFTER_SFT)
    grpo = train_for(trainer, (1 - key["switch"]) * task.seconds) if key["switch"] < 1 else {}
    store(key, trainer, task, sft_steps=steps, **grpo)


ARMS = {"untrained": run_untrained, "teaching": run_teaching, "sft": run_sft_then_grpo, "stock": run_stock}


def planned(names: list[str]) -> list[dict[str, Any]]:
    variants: list[dict[str, Any]] = [{"arm": "untrained"}]
    variants += [{"arm": "stock", "seed": seed} for seed in SEEDS]
    for seed, share in product(SEEDS, SHARES):
        variants.append({"arm": "teaching", "share": share, "seed": seed})
        variants += [{"arm": "sft", "share": share, "seed": seed, "switch": switch} for switch in SWITCHES]
    return [{"task": name} | variant for variant in variants for name in names]


def scores(**key: Any) -> list[float]:
    return [run["pass_at_1"] for run in stored(**key)]


def cell(arm: str, **key: Any) -> str:
    """For SFT, the switch that did best on the held-out rows themselves."""
    note = ""
    if arm == "sft":
        key["switch"] = max(SWITCHES, key=lambda switch: sum(scores(arm=arm, switch=switch, **key)))
        note = f" ({key['switch']:.0%} SFT)"
    return ", ".join(f"{score:.2f}" for score in scores(arm=arm, **key)) + note


def print_table() -> None:
    lines = {"Untrained": {"arm": "untrained"}, "Stock GRPO": {"arm": "stock"}}
    for share, rows in zip(SHARES, ("every row", "a tenth"), strict=True):
        lines[f"Teaching, {rows}"] = {"arm": "teaching", "share": share}
        lines[f"SFT then GRPO, {rows}"] = {"arm": "sft", "share": share}
    print(f"\n| | {' | '.join(TASKS)} |\n{'|---' * (len(TASKS) + 1)}|")
    for label, key in lines.items():
        print(f"| {label} | {' | '.join(cell(task=name, **key) for name in TASKS)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}")
    tasks = {name: TASKS[name]() for name in parser.parse_args().tasks}
    for run in planned(list(tasks)):
        if not stored(**run):
            ARMS[run["arm"]](tasks[run["task"]], run)
    print_table()
