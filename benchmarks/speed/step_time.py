"""Step time and peak memory as ratios to stock TRL, and the guard's own share of a step."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from transformers import LogitsProcessorList, TrainerCallback
from trl import GRPOTrainer

from trl_grpo_guard import GuardedGRPOTrainer

from ..common import ON_CUDA, build, train_quietly

Case = Callable[[], dict[str, Any]]
_GUARDS = ["_build_batch", "_note_sampler", "_note_completions", "_note_rewards", "_note_log_probs", "_shape_loss"]
_GUARDS += ["_begin_step", "_before_update", "_after_update", "_end_step", "_judge_log"]
_TRLS = [
    *("_generate_and_score_completions", "_generate", "_generate_single_turn", "_calculate_rewards"),
    *("_get_per_token_logps_and_entropies", "compute_loss"),
]


def now() -> float:
    """Processor time, which other work on the machine disturbs less than it does wall time. A GPU needs wall time."""
    return time.perf_counter() if ON_CUDA else time.process_time()


class Clock(TrainerCallback):
    """Step 1 is warm-up."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, float]] = []
        self.own = 0.0
        self._in_guard, self._since = [False], 0.0

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if "loss" in logs:
            self.marks.append((now(), self.own))

    @contextmanager
    def attributing(self) -> Iterator[None]:
        """Count time as the guard's from when one of its methods is entered until it calls TRL or returns."""
        hooks = {
            GuardedGRPOTrainer: _GUARDS,
            GRPOTrainer: _TRLS,
            LogitsProcessorList: ["__call__"],  # These cases have no processor but the guard's.
        }
        with ExitStack() as stack:
            for owner, names in hooks.items():
                for name in names:
                    stack.enter_context(patch.object(owner, name, self._timed(getattr(owner, name), owner)))
            yield

    def _timed(self, method: Any, owner: type) -> Any:
        @functools.wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._settle()
            self._in_guard.append(owner is not GRPOTrainer)
            try:
                return method(*args, **kwargs)
            finally:
                self._settle()
                self._in_guard.pop()

        return timed

    def _settle(self) -> None:
        moment = now()
        self.own, self._since = self.own + (moment - self._since) * self._in_guard[-1], moment


def _only_watching(options: dict[str, Any]) -> dict[str, Any]:
    """What shared prefixes save would hide what watching costs."""
    return options if options.get("stock") else options | {"share_prefixes": False}


def _timed_run(case: Case, steps: int, **options: Any) -> tuple[float, float]:
    """Seconds for all steps but the first, and the guard's share of them."""
    clock = Clock()
    with clock.attributing():  # The trainer binds its methods as it is built.
        trainer = build(max_steps=steps + 1, **case(), **_only_watching(options))
        trainer.add_callback(clock)
        train_quietly(trainer)
    seconds, own = (last - first for first, last in zip(clock.marks[0], clock.marks[-1], strict=True))
    return seconds, own / seconds


def _ratios(values: list[float]) -> str:
    return f"{median(values):.3f}× ({min(values):.3f} to {max(values):.3f})"


def step_time(case: Case, pairs: int, steps: int, **guard_options: Any) -> str:
    """Stock and guarded runs alternate. Each guarded run is compared with the stock runs on either side of it."""
    stock, guarded, shares = [_timed_run(case, steps, stock=True)[0]], [], []
    for _ in range(pairs):
        seconds, share = _timed_run(case, steps, **guard_options)
        stock.append(_timed_run(case, steps, stock=True)[0])
        guarded.append(2 * seconds / sum(stock[-2:]))
        shares.append(share)
    control = [after / before for before, after in pairwise(stock)]
    return f"{_ratios(guarded)}; own work {median(shares):.1%} of a step; stock against stock {_ratios(control)}"


def _report_peak(case: Case, steps: int, stock: bool, pipe: Any) -> None:
    train_quietly(build(max_steps=steps, **case(), **_only_watching({"stock": stock})))
    # Not ru_maxrss, which starts from the parent's peak.
    resident = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    pipe.send(torch.cuda.max_memory_allocated() / 1024 if ON_CUDA else resident)


def peak_memory(case: Case, steps: int) -> str:
    """Peak memory, resident or on the GPU, of a process of its own for each run."""
    context, peaks = multiprocessing.get_context("spawn"), []
    for stock in (True, False, True):
        ours, theirs = context.Pipe()
        process = context.Process(target=_report_peak, args=(case, steps, stock, theirs))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"The run that measures memory ended with code {process.exitcode}.")
        peaks.append(ours.recv())
    before, guarded, after = peaks
    ratio, control = 2 * guarded / (before + after), after / before
    return f"{ratio:.3f}× of {before / 1024:.0f} MiB; stock against stock {control:.3f}×"
