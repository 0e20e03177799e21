"""`grpo-guard demo`: a flat run, a task out of reach and a collapse, each scored on held-out tickets."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import wandb
from datasets import Dataset
from rich.console import Console
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from ..config import GuardedGRPOConfig
from ..runs.run import read_run
from ..trainer.trainer import GuardedGRPOTrainer
from . import display, long_desk
from .accident import Accident
from .budget import TokenBudget, cpu_settings
from .desk.evaluation import Score
from .long_desk.evaluation import evaluate
from .long_desk.tickets import MAX_COMPLETION_LENGTH, with_stage_rows

SHORT_KINDS, FLAT_STEPS, STEERED_STEPS = ("cancel", "damaged"), 15, 40

TOKENS = 120_000
# Each as `python -m benchmarks.routing` tuned it.
STOCK = {"learning_rate": 3e-3, "beta": 0.02, "scale_rewards": "none"}
MIXED = {"learning_rate": 1e-3, "beta": 0.02, "scale_rewards": "none"}
GUARD = {"learning_rate": 1e-3, "group_routing": True, "task_column": "kind"}

COLLAPSE_STEPS, FEWEST_COLLAPSE_STEPS = 50, 40
GOING_ON = {"learning_rate": 3e-4, "save_strategy": "steps", "save_steps": 10, "save_total_limit": 2}


def run_demo(output_dir: Path, steps: int | None, seed: int) -> None:
    """Give each trainer the same number of generated tokens, or else `steps` steps."""
    disable_progress_bar()
    # A model this small gains little from more, and on a busy machine they wait for each other at every operation.
    torch.set_num_threads(1)
    with _default_environment(TRL_EXPERIMENTAL_SILENCE="1"):
        demo = _Demo(output_dir, steps, seed)
        demo.show_flat_run()
        trained = demo.show_stages()
        if steps is None or steps >= FEWEST_COLLAPSE_STEPS:
            demo.show_collapse(trained)
        else:
            demo.console.print(f"The collapse is left out, as it takes {FEWEST_COLLAPSE_STEPS} steps to show.")


class _Demo:
    def __init__(self, output_dir: Path, steps: int | None, seed: int) -> None:
        self.console = Console(markup=False, highlight=False)
        self._output_dir, self._steps, self._seed = output_dir, steps, seed
        with self.console.status("Warm-starting a two-layer model"):
            self._warm_start = long_desk.build_model(str(output_dir / "warm-start"))
        self._tokenizer, tickets = AutoTokenizer.from_pretrained(self._warm_start), long_desk.build_dataset()
        self._tickets, self._held_out = tickets["train"], tickets["test"].to_list()

    def show_flat_run(self) -> None:
        self.console.print(display.FLAT)
        rows = Dataset.from_list([row for row in self._tickets.to_list() if row["kind"] in SHORT_KINDS])
        held_out = [row for row in self._held_out if row["kind"] in SHORT_KINDS]
        scores = {"Before": evaluate(AutoModelForCausalLM.from_pretrained(self._warm_start), self._tokenizer, held_out)}
        for name, folder, steps, is_steered in (
            ("Default rate", "flat", self._steps or FLAT_STEPS, False),
            ("Steered rate", "steered", self._steps or STEERED_STEPS, True),
        ):
            config = self._config(self._output_dir / folder, {"max_steps": steps, "adaptive_learning_rate": is_steered})
            trainer = GuardedGRPOTrainer(args=GuardedGRPOConfig(**config), **self._parts(self._warm_start, rows))
            self._train(trainer, name, steps)
            scores[name] = evaluate(trainer.model, self._tokenizer, held_out)
        self.console.print("", display.comparison(scores, len(held_out)))

    def show_stages(self) -> str:
        """Returns the folder of the model that the guard trained."""
        self.console.print(display.STAGES)
        start, stock_dir, guard_dir = self._warm_start, self._output_dir / "stock", self._output_dir / "guarded"
        scores, tokens = {"Warm start": self._score(AutoModelForCausalLM.from_pretrained(start))}, {}
        for name, folder, settings, rows in (
            ("Stock TRL", stock_dir, STOCK, self._tickets),
            ("Stock, stages mixed in", self._output_dir / "mixed", MIXED, with_stage_rows(self._tickets)),
        ):
            stock = GRPOTrainer(args=GRPOConfig(**self._config(folder, settings)), **self._parts(start, rows))
            tokens[name], scores[name] = self._train(stock, name, self._steps), self._score(stock.model)
            stock.save_state()
        with _wandb_run(self._output_dir) as wandb_dir:
            guard = GuardedGRPOTrainer(
                args=GuardedGRPOConfig(**self._config(guard_dir, GUARD | {"report_to": "wandb"})),
                stage_func=long_desk.ticket_stages,
                behavior_funcs=[long_desk.handed_off],
                **self._parts(start, self._tickets),
            )
            tokens["Guard"], scores["Guard"] = self._train(guard, "Guard", self._steps), self._score(guard.model)
        guard.save_model(trained := str(self._output_dir / "trained"))
        self.console.print("", display.comparison(scores, len(self._held_out), tokens))
        self.console.print(f"\nThe guard's ledger\n{guard.ledger}\n")
        self.console.print(f"Report:  {read_run(guard_dir).report(stock_dir)}", soft_wrap=True)
        self.console.print(f"W&B run: {wandb_dir}\n", soft_wrap=True)
        return trained

    def show_collapse(self, start: str) -> None:
        self.console.print(display.COLLAPSE)
        steps = self._steps or COLLAPSE_STEPS
        stock_dir, guard_dir = self._output_dir / "collapsed", self._output_dir / "rolled-back"
        for checkpoint in [*stock_dir.glob("checkpoint-*"), *guard_dir.glob("checkpoint-*")]:  # of an earlier demo
            shutil.rmtree(checkpoint)
        settings = GOING_ON | {"max_steps": steps}
        stock = GRPOTrainer(args=GRPOConfig(**self._config(stock_dir, settings)), **self._parts(start, self._tickets))
        config = GuardedGRPOConfig(**self._config(guard_dir, settings), max_rollbacks=2)
        scores = {"Before": self._score(stock.model)}
        for name, trainer in (
            ("Stock TRL", stock),
            ("Guard", GuardedGRPOTrainer(args=config, **self._parts(start, self._tickets))),
        ):
            trainer.add_callback(Accident(after=steps * 2 // 5))
            self._train(trainer, name, steps)
            scores[name] = self._score(trainer.model)
        stock.save_state()
        self.console.print("", display.comparison(scores, len(self._held_out)))
        self.console.print(f"Report:  {read_run(guard_dir).report(stock_dir)}", soft_wrap=True)

    def _config(self, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
        own = {"output_dir": str(folder), "max_completion_length": MAX_COMPLETION_LENGTH, "seed": self._seed}
        return cpu_settings() | own | ({"max_steps": self._steps} if self._steps else {}) | settings

    def _parts(self, model: str, rows: Any) -> dict[str, Any]:
        return {
            "model": AutoModelForCausalLM.from_pretrained(model),
            "reward_funcs": long_desk.settled,
            "processing_class": self._tokenizer,
            "train_dataset": rows,
        }

    def _score(self, model: Any) -> Score:
        return evaluate(model, self._tokenizer, self._held_out)

    def _train(self, trainer: Any, name: str, steps: int | None) -> int:
        """Train with a progress bar in place of the log lines, and return the number of tokens generated."""
        with display.progress_bar(name, steps or TOKENS, self.console) as show:
            budget = TokenBudget(math.inf if steps else TOKENS, lambda tokens, step: show(step if steps else tokens))
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(budget)
            trainer.train()
        return budget.tokens


@contextmanager
def _wandb_run(output_dir: Path) -> Iterator[Path]:
    """A W&B run that needs no login and keeps its files under `output_dir`. Yields the run's folder."""
    home = output_dir.resolve() / "wandb"
    folders = {f"WANDB_{name.upper()}_DIR": str(home / name) for name in ("data", "cache", "config")}
    with _default_environment(WANDB_MODE="offline", WANDB_SILENT="true", **folders):
        project = os.environ.get("WANDB_PROJECT", "trl-grpo-guard")
        with wandb.init(project=project, name="desk-demo", dir=home.parent) as run:
            yield Path(run.dir).parent


@contextmanager
def _default_environment(**defaults: str) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
