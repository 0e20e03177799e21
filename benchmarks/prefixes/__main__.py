import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

from transformers import set_seed

from ..common import Table, build, logged, spread, train_quietly
from ..speed import cases
from ..speed.step_time import now
from . import workloads
from .measuring import Step, measure

# Rows in a micro-batch, and β.
BATCHES = {"one micro-batch": (16, 0.0), "micro-batches of 8, KL": (8, 0.04)}
_PAGES = {"num_blocks": 64, "max_batch_tokens": 1024}  # Left to itself, it takes most of the free memory.


def _total(steps: list[Step], field: str) -> float:
    return float(sum(getattr(step, field) for step in steps))


def _peak(steps: list[Step], *fields: str) -> float:
    return float(max(getattr(step, field) for step in steps for field in fields))


def _options(given: argparse.Namespace, name: str, batch: str) -> dict[str, Any]:
    work = workloads.workload(name, given.gsm8k, given.first_row)
    return workloads.options_for(work, *BATCHES[batch], given.dtype)


def _warm_up(given: argparse.Namespace) -> None:
    """The first run of a process loads kernels and libraries."""
    measure(stock=True, **_options(given, "maths", "one micro-batch") | {"max_completion_length": 2, "max_steps": 1})


def _after_a_first_step(count: int, options: dict[str, Any]) -> list[Step]:
    """The guard's first step also examines the gap to the sampler. It is timed apart, on the second step's prompts."""
    rows = options["train_dataset"]
    groups = options["per_device_train_batch_size"] * options["gradient_accumulation_steps"] // 8
    repeated = rows.select([*range(groups), *range(len(rows))])
    return measure(False, max_steps=count + 1, **options | {"train_dataset": repeated})


def steps(given: argparse.Namespace) -> None:
    columns = ["Stock, s", "Step", "Sampling", "The rest", "First step", "Peak memory", "Training's memory"]
    table = Table("prefixes", "Workload", *columns, adds=True)
    _warm_up(given)
    for batch in given.batches:
        for name in given.workloads:
            options = _options(given, name, batch)
            stock, ours = measure(True, max_steps=given.steps, **options), _after_a_first_step(given.steps, options)
            whole, sampling = (
                [_total(run, key) for run in (stock, ours[1:])] for key in ("seconds", "sampling_seconds")
            )
            peaks = [_peak(run, "sampling_memory", "training_memory") for run in (stock, ours)]
            table.add(
                f"{name}, {batch}",
                f"{whole[0] / given.steps:.1f}",
                f"{whole[0] / whole[1]:.1f}×",
                f"{sampling[0] / sampling[1]:.1f}×",
                f"{(whole[0] - sampling[0]) / (whole[1] - sampling[1]):.1f}×",
                f"{stock[0].seconds / ours[0].seconds:.1f}×",
                f"{peaks[1] / peaks[0]:.2f}",
                f"{_peak(ours, 'training_memory') / _peak(stock, 'training_memory'):.2f}",
                stock=list(map(asdict, stock)),
                guard=list(map(asdict, ours)),
            )


def continuous_batching(given: argparse.Namespace) -> None:
    """It changes only the sampling, so only that is timed."""
    table = Table("prefixes-batching", "Workload", "`generate`, s", "Continuous batching, s", "The guard, s", adds=True)
    _warm_up(given)
    paged = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": _PAGES}
    for name in given.workloads:
        seconds = []
        for stock, more in ((True, {}), (True, paged), (False, {})):
            trainer = build(stock, **_options(given, name, "one micro-batch"), **more)
            prompts = [row["prompt"] for row in trainer.train_dataset.select(range(2)) for _ in range(8)]
            if not stock:
                trainer._sharing.prove()
            start = now()
            trainer._generate(prompts)
            seconds.append(now() - start)
        table.add(name, *(f"{each:.1f}" for each in seconds))


def overhead(given: argparse.Namespace) -> None:
    """Runs with the setting on and off alternate."""
    table = Table("prefixes-overhead", "Case", "Step time, on against off")
    tiny = [(32, 4), (64, 8), (64, 24), (128, 64)]
    rows: dict[str, Callable[[], dict[str, Any]]] = {
        f"Two layers of width {width}, prompts of {prompt}": lambda w=width, p=prompt: cases.two_layers(w, p)  # type: ignore[misc]
        for width, prompt in tiny
    }
    rows["4M parameters, nothing to share"] = cases.nothing_to_share
    for name, case in rows.items():
        ratios = []
        for _ in range(5 * given.steps):
            on, off = (
                median(step.seconds for step in measure(False, max_steps=5, share_prefixes=each, **case())[1:])
                for each in (True, False)
            )
            ratios.append(on / off)
        table.add(name, f"{median(ratios):.3f}×", ratios=ratios)


def curves(given: argparse.Namespace) -> None:
    """In bf16, rounding soon makes the two runs sample differently. In float32 it should not."""
    file = "prefixes-curves" if given.dtype == "bfloat16" else f"prefixes-curves-{given.dtype}"
    table = Table(file, "Trainer", "Steps 1 to 5", "6 to 10", "11 to 15", "16 to 20")
    questions = workloads.workload("maths", given.gsm8k, given.first_row).questions
    work = workloads.Workload("Answer with a number.", [" ".join(each.split()[:12]) for each in questions], 6)

    def digits(completions: list[Any], **_: Any) -> list[float]:
        return [fmean(map(str.isdigit, each[0]["content"] or " ")) for each in completions]

    for name, stock in (("Stock", True), ("The guard", False)):
        rewards = []
        for seed in (1, 2, 3):
            options = workloads.options_for(work, 8, 0.0, given.dtype)
            options |= {"reward_funcs": digits, "learning_rate": 1e-3, workloads.CHECKPOINTING: False}
            set_seed(seed)  # for the adapter
            rewards.append(logged(train_quietly(build(stock, max_steps=20, seed=seed, **options)), "reward"))
        means = ([fmean(run[start : start + 5]) for run in rewards] for start in range(0, 20, 5))
        table.add(name, *(spread(each, 2) for each in means), rewards=rewards)


if __name__ == "__main__":
    parts = {"steps": steps, "batching": continuous_batching, "overhead": overhead, "curves": curves}
    parser = argparse.ArgumentParser(description="share_prefixes beside stock TRL.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("gsm8k", type=Path, help="JSON lines with GSM8K's question and answer, 200 or more")
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=BATCHES)
    parser.add_argument("--steps", type=int, default=1, help="timed, after the first")
    parser.add_argument("--first_row", type=int, default=128)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
