"""The time and memory of `grpo-guard report`, from start to exit, by the size and the form of what it is given."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_COMMAND = (
    "import sys; from trl_grpo_guard.cli.main import main; code = main(['report', sys.argv[1]]);"
    "print(code, 'torch' in sys.modules, *[x.split()[1] for x in open('/proc/self/status') if 'VmHWM' in x])"
)
_TIMINGS_A_STEP = 8  # TRL's profiling logs each as a row of its own.


def _rows(count: int, seed: int = 0) -> Iterator[dict[str, float]]:
    """The reward rises, levels off and collapses."""
    noise = random.Random(seed).gauss
    for step in range(1, count + 1):
        reward = min(0.2 + step / count, 0.7) * (step < 0.9 * count) + abs(noise(0, 0.05))
        means = {"loss": 0.01, "grad_norm": 1, "kl": 0.02, "entropy": 0.8, "reward_std": 0.3}
        means |= {"frac_reward_zero_std": 0.3, "completions/mean_length": 200, "completions/clipped_ratio": 0.05}
        means |= {f"completions/other_{number}": 1 for number in range(14)}
        row = {"step": step, "learning_rate": 1e-6, "reward": reward, "rewards/accuracy/mean": reward}
        yield row | {key: mean * noise(1, 0.1) for key, mean in means.items()}


def _state(folder: Path, count: int, seed: int = 0) -> Path:
    folder.mkdir(parents=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": list(_rows(count, seed))}))
    return folder


def _wandb_run(folder: Path, count: int) -> Path:
    """A real offline run."""
    import wandb

    folder.mkdir()
    run = wandb.init(dir=folder, mode="offline", settings=wandb.Settings(silent=True, console="off"))
    for row in _rows(count):
        step = row.pop("step")
        for number in range(_TIMINGS_A_STEP):
            run.log({f"profiling/Time taken: GRPOTrainer.part_{number}": row["loss"], "train/global_step": step - 1})
        run.log({f"train/{key}": value for key, value in row.items()} | {"train/global_step": step})
    place = Path(run.dir).parent
    run.finish()
    wandb.teardown()
    return place


def _too_large(folder: Path) -> Path:
    folder.mkdir()
    (folder / "train.log.gz").write_bytes(gzip.compress(b" " * 2**24) * 256)  # 4 GiB
    return folder / "train.log.gz"


def _timed(case: str, path: Path) -> dict[str, Any]:
    before = os.times()
    printed = subprocess.run([sys.executable, "-c", _COMMAND, path], capture_output=True, text=True, check=True).stdout
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    code, has_torch, peak = printed.split()[-3:]
    files = [path] if path.is_file() else [*path.rglob("*.wandb"), *path.rglob("trainer_state.json")]
    size = sum(file.stat().st_size for file in files)
    figures = {"mb": round(size / 1e6, 1), "seconds": round(seconds, 1), "peak_mb": int(peak) // 1000}
    return {"case": case, **figures, "exit_code": int(code), "imports_torch": has_torch == "True"}


def measure() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for count in (1_000, 10_000, 100_000):
            yield _timed(f"trainer_state.json, {count:,} steps", _state(root / f"state-{count}", count))
        for count in (1_000, 10_000):
            yield _timed(f"W&B folder, {count:,} steps", _wandb_run(root / f"wandb-{count}", count))
        for runs in (5, 50):
            for seed in range(runs):
                _state(root / f"sweep-{runs}" / str(seed), 1_000, seed)
            yield _timed(f"{runs} runs of 1,000 steps", root / f"sweep-{runs}")
        yield _timed("4 GiB, compressed", _too_large(root / "large"))
