"""What the benchmarks share."""

import io
import os
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.demo.run import cpu_settings
from trl_grpo_guard.monitor import storage
from trl_grpo_guard.monitor.errors import NonFiniteWeightsError

RESULTS = Path(__file__).parent / "results"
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
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(NonFiniteWeightsError):
        trainer.train()
    return trainer


def logged(trainer: Any, key: str) -> list[float]:
    return [entry[key] for entry in trainer.state.log_history if entry.get(key) is not None]


def spread(values: Iterable[float], digits: int = 3) -> str:
    values = list(values)
    return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"


class Table:
    """Prints each row as Markdown, and stores it in `results/NAME.jsonl` with the runs behind it.

    With `adds`, the stored rows that are not measured again stay.
    """

    def __init__(self, name: str, *columns: str, adds: bool = False) -> None:
        self._path, self._columns = RESULTS / f"{name}{'-cuda' * ON_CUDA}.jsonl", columns
        stored = storage.read_lines(self._path) if adds and self._path.exists() else []
        self._rows = {row[columns[0]]: row for row in stored}
        print(f"\n{_as_markdown(columns)}\n{_as_markdown(['---'] * len(columns))}", flush=True)

    def add(self, *cells: object, **runs: Any) -> None:
        print(_as_markdown(cells), flush=True)
        self._rows[cells[0]] = dict(zip(self._columns, cells, strict=True)) | runs
        storage.write_lines(self._path, self._rows.values())


def _as_markdown(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
