"""The time to read and judge a log, by its length. The reward rises, levels off and collapses."""

import json
import random
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_grpo_guard import read_run


def _rows(count: int) -> Iterator[dict[str, float]]:
    noise = random.Random(0).gauss
    for step in range(1, count + 1):
        reward = min(0.2 + step / count, 0.7) * (step < 0.9 * count) + abs(noise(0, 0.05))
        means = {"loss": 0.01, "grad_norm": 1, "kl": 0.02, "entropy": 0.8, "reward_std": 0.3}
        means |= {"frac_reward_zero_std": 0.3, "completions/mean_length": 200, "completions/clipped_ratio": 0.05}
        row = {"step": step, "learning_rate": 1e-6, "reward": reward, "rewards/accuracy/mean": reward}
        yield row | {key: mean * noise(1, 0.1) for key, mean in means.items()}


def measure() -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "trainer_state.json"
        for count in (1_000, 10_000, 100_000):
            log.write_text(json.dumps({"log_history": list(_rows(count))}))
            seconds = timeit.repeat(
                lambda: read_run(log), "import gc; gc.enable()", time.process_time, 3 if count < 1e5 else 1, 1
            )
            yield {"rows": count, "seconds": [round(each, 2) for each in seconds]}
