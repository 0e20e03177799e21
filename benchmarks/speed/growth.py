"""How the guard's costs grow with the number of tasks and of steps."""

import gc
import sys
import time
import types
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from trl_grpo_guard import read_run
from trl_grpo_guard.monitor.storage import save_state
from trl_grpo_guard.routing.feeds import IndexedFeed, content_key
from trl_grpo_guard.routing.groups import route_groups
from trl_grpo_guard.routing.ledger import Task
from trl_grpo_guard.routing.scheduler import LedgerScheduler
from trl_grpo_guard.routing.stages import Curriculum
from trl_grpo_guard.settings import RunSettings

from ..common import SCRATCH, build, train_quietly
from . import cases

GROUPS = 64


def deep_size(root: object, excluded: Sequence[object] = ()) -> int:
    """Bytes reachable from `root`, short of classes, modules, functions and `excluded`."""
    seen, pending, size = set(map(id, excluded)), [root], 0
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType | types.MethodType):
            continue
        seen.add(id(item))
        size += sys.getsizeof(item) + (item.nbytes if isinstance(item, torch.Tensor) else 0)
        pending += [item.base] if isinstance(item, np.ndarray) else gc.get_referents(item)
    return size


class Rows(Sequence[dict[str, Any]]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return {"prompt": f"question {index}"}


def ledger(tasks: int) -> str:
    """A step chooses 64 prompts from a full ledger, and files their groups: a third mastered, a third unsolved."""
    rows, settings = Rows(tasks), RunSettings(group_routing=True)
    scheduler = LedgerScheduler(IndexedFeed(rows, shuffle=True, seed=0), Curriculum(), settings, GROUPS)
    for position in range(tasks):
        scheduler.ledger.put(Task(content_key(rows[position]), "", position, position))
    rewards = np.array([[1.0] * 8, [0.0] * 8, [1.0, 0.0] * 4])[np.arange(GROUPS) % 3]
    seconds = []
    for step in range(1, 301):
        start = time.process_time()
        scheduler.begin_batch(step, [])
        draws = scheduler.draw(GROUPS, 1, refill=False)
        routes = route_groups(rewards, rewards, np.zeros(GROUPS, bool), settings)
        scheduler.observe(draws, types.SimpleNamespace(total=rewards, score=rewards, routes=routes))  # type: ignore[arg-type]
        scheduler.ledger.counts()
        seconds.append(time.process_time() - start)
    start = time.perf_counter()
    save_state(SCRATCH / "ledger", scheduler.state_dict())
    saved = time.perf_counter() - start
    size = deep_size(scheduler) / tasks
    return f"{1000 * median(seconds):.1f} ms a step; {size:.0f} bytes a task; saved in {saved:.2f} s"


def long_run() -> str:
    sizes = {}

    class Weigh(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (500, 5000):
                others = [trainer, trainer.args, trainer.state, trainer.accelerator, trainer.train_dataset]
                sizes[state.global_step] = deep_size(trainer._session, others)

    options = cases.tiniest()
    options["train_dataset"] = options["train_dataset"].select(range(256))
    trainer = build(max_steps=5000, group_routing=True, refill_rounds=0, adaptive_beta=True, **options)
    trainer.add_callback(Weigh())
    train_quietly(trainer)
    start = time.perf_counter()
    report = read_run(trainer.args.output_dir).report()
    built = time.perf_counter() - start
    memory = f"guard memory {sizes[5000] / 1e3:.0f} kB against {sizes[500] / 1e3:.0f} kB"
    return f"{memory}; report {report.stat().st_size / 1e6:.1f} MB, built in {built:.1f} s"
