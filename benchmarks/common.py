"""What the benchmarks share."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.demo.budget import cpu_settings

SCRATCH = Path("runs/benchmarks")
MODELS = SCRATCH / "models"
ON_CUDA = os.environ.get("BENCH_DEVICE") == "cuda"


def build(stock: bool = False, **options: Any) -> Any:
    """Options that are config fields go to the config, and the rest to the trainer."""
    config_class, trainer_class = (GRPOConfig, GRPOTrainer) if stock else (GuardedGRPOConfig, GuardedGRPOTrainer)
    settings = cpu_settings() | {"output_dir": str(SCRATCH / "latest")}
    settings |= {"use_cpu": False, "bf16": True} if ON_CUDA else {}
    settings |= {name: options.pop(name) for name in list(options) if name in config_class.__dataclass_fields__}
    return trainer_class(args=config_class(**settings), **options)


def train_quietly(trainer: Any) -> Any:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        trainer.train()
    return trainer


def logged(trainer: Any, key: str) -> list[float]:
    return [entry[key] for entry in trainer.state.log_history if entry.get(key) is not None]


def spread(values: Iterable[float], digits: int = 3) -> str:
    values = list(values)
    return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"


def print_header(*columns: str) -> None:
    print()
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
