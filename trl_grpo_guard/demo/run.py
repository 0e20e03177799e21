"""`grpo-guard demo`: a flat run, a task out of reach and a collapse, each scored on held-out tickets."""

import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wandb
from datasets import Dataset
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from ..config import GuardedGRPOConfig
from ..runs.run import read_run
from ..trainer.trainer import GuardedGRPOTrainer
from . import long_desk
from .long_desk import MAX_COMPLETION_LENGTH, PROCEDURES, Score, evaluate, with_stage_rows

SHORT_KINDS = ("cancel", "damaged")
FLAT_STEPS, STEERED_STEPS = 15, 40

TOKENS = 120_000
# Each as `python -m benchmarks.routing` tuned it.
STOCK = {"learning_rate": 3e-3, "beta": 0.02, "scale_rewards": "none"}
MIXED = {"learning_rate": 1e-3, "beta": 0.02, "scale_rewards": "none"}
GUARD = {"learning_rate": 1e-3, "group_routing": True, "task_column": "kind"}

COLLAPSE_STEPS, FEWEST_COLLAPSE_STEPS = 50, 40
GOING_ON = {"learning_rate": 3e-4, "save_strategy": "steps", "save_steps": 10, "save_total_limit": 2}

# Steps and the learning rate's schedule are both left open, as the budget ends the run.
NO_STEP_LIMIT = 1_000_000

FLAT = (
    "1. A flat run. A tiny agent learns to settle short support tickets, at TRL's default learning rate. The reward "
    "shows nothing, and the guard says why. Then it trains again with adaptive_learning_rate=True.\n"
)
STAGES = (
    "2. Tasks that are out of reach. Now the tickets take up to nine calls. The agent almost never gets a long "
    "one right by chance, so GRPO has no success to learn from. The guard practises such tickets in stages. Stock TRL "
    "runs at the best settings that a search found, once on the tickets and once with the same stages mixed into its "
    "dataset. Each run generates as many tokens.\n"
)
COLLAPSE = (
    "3. A collapse. The agent that the guard trained goes on training, and three updates are made at 100 times the "
    "learning rate. Both trainers save checkpoints, and the guard has max_rollbacks=2.\n"
)


def run_demo(output_dir: Path, steps: int | None, seed: int) -> None:
    """Give each trainer the same number of generated tokens, or else `steps` steps."""
    disable_progress_bar()
    # A model this small gains little from more, and on a busy machine they wait for each other at every operation.
    torch.set_num_threads(1)
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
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
        self._output_dir = output_dir
        self._steps = steps
        self._seed = seed
        with self.console.status("Warm-starting a two-layer model"):
            self._warm_start = long_desk.build_model(str(output_dir / "warm-start"))
        self._tokenizer = AutoTokenizer.from_pretrained(self._warm_start)
        tickets = long_desk.build_dataset()
        self._tickets = tickets["train"]
        self._held_out = tickets["test"].to_list()

    def show_flat_run(self) -> None:
        self.console.print(FLAT)
        rows = Dataset.from_list([row for row in self._tickets.to_list() if row["kind"] in SHORT_KINDS])
        held_out = [row for row in self._held_out if row["kind"] in SHORT_KINDS]
        scores = {"Before": evaluate(AutoModelForCausalLM.from_pretrained(self._warm_start), self._tokenizer, held_out)}
        for name, folder, steps, is_steered in (
            ("Default rate", "flat", self._steps or FLAT_STEPS, False),
            ("Steered rate", "steered", self._steps or STEERED_STEPS, True),
        ):
            settings = {"max_steps": steps, "adaptive_learning_rate": is_steered}
            trainer = self._build(GuardedGRPOTrainer, self._output_dir / folder, self._warm_start, rows, settings)
            self._train(trainer, name, steps)
            scores[name] = evaluate(trainer.model, self._tokenizer, held_out)
        self.console.print("", _comparison(scores, len(held_out)))

    def show_stages(self) -> str:
        """Returns the folder of the model that the guard trained."""
        self.console.print(STAGES)
        start = self._warm_start
        stock_dir, guard_dir = self._output_dir / "stock", self._output_dir / "guarded"
        scores = {"Warm start": self._score(AutoModelForCausalLM.from_pretrained(start))}
        tokens = {}
        for name, folder, settings, rows in (
            ("Stock TRL", stock_dir, STOCK, self._tickets),
            ("Stock, stages mixed in", self._output_dir / "mixed", MIXED, with_stage_rows(self._tickets)),
        ):
            stock = self._build(GRPOTrainer, folder, start, rows, settings)
            tokens[name] = self._train(stock, name, self._steps)
            scores[name] = self._score(stock.model)
            stock.save_state()
        code = {"stage_func": long_desk.ticket_stages, "behavior_funcs": [long_desk.handed_off]}
        with _wandb_run(self._output_dir) as run:
            wandb_dir = Path(run.dir).parent
            settings = GUARD | {"report_to": "wandb"}
            guard = self._build(GuardedGRPOTrainer, guard_dir, start, self._tickets, settings, **code)
            tokens["Guard"] = self._train(guard, "Guard", self._steps)
            scores["Guard"] = self._score(guard.model)
        trained = str(self._output_dir / "trained")
        guard.save_model(trained)
        self.console.print("", _comparison(scores, len(self._held_out), tokens))
        self.console.print(f"\nThe guard's ledger\n{guard.ledger}\n")
        self.console.print(f"Report:  {read_run(guard_dir).report(stock_dir)}", soft_wrap=True)
        self.console.print(f"W&B run: {wandb_dir}\n", soft_wrap=True)
        return trained

    def show_collapse(self, start: str) -> None:
        self.console.print(COLLAPSE)
        steps = self._steps or COLLAPSE_STEPS
        stock_dir, guard_dir = self._output_dir / "collapsed", self._output_dir / "rolled-back"
        for checkpoint in [*stock_dir.glob("checkpoint-*"), *guard_dir.glob("checkpoint-*")]:  # of an earlier demo
            shutil.rmtree(checkpoint)
        settings = GOING_ON | {"max_steps": steps}
        stock = self._build(GRPOTrainer, stock_dir, start, self._tickets, settings)
        guard = self._build(GuardedGRPOTrainer, guard_dir, start, self._tickets, settings | {"max_rollbacks": 2})
        scores = {"Before": self._score(stock.model)}
        for name, trainer in (("Stock TRL", stock), ("Guard", guard)):
            trainer.add_callback(Accident(after=steps * 2 // 5))
            self._train(trainer, name, steps)
            scores[name] = self._score(trainer.model)
        stock.save_state()
        self.console.print("", _comparison(scores, len(self._held_out)))
        self.console.print(f"Report:  {read_run(guard_dir).report(stock_dir)}", soft_wrap=True)

    def _build(self, kind: type, folder: Path, start: str, rows: Dataset, settings: dict[str, Any], **code: Any) -> Any:
        """Return a trainer of that class, for the model in the folder `start`."""
        own: dict[str, Any] = {"output_dir": str(folder), "seed": self._seed, "max_steps": self._steps or NO_STEP_LIMIT}
        config_class = GRPOConfig if kind is GRPOTrainer else GuardedGRPOConfig
        args = config_class(max_completion_length=MAX_COMPLETION_LENGTH, **cpu_settings() | own | settings)
        model = AutoModelForCausalLM.from_pretrained(start)
        return kind(model, long_desk.settled, args, train_dataset=rows, processing_class=self._tokenizer, **code)

    def _score(self, model: Any) -> Score:
        return evaluate(model, self._tokenizer, self._held_out)

    def _train(self, trainer: Any, name: str, steps: int | None) -> int:
        """Train with a progress bar in place of the log lines, and return the number of tokens generated."""
        columns = TextColumn("{task.description:<22}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        if not self.console.is_terminal:  # There the bar appears only once it is full.
            self.console.print(f"Training: {name}")
        with Progress(*columns, console=self.console, refresh_per_second=2) as progress:
            bar = progress.add_task(name, total=steps or TOKENS)
            if steps:
                budget = TokenBudget(math.inf, lambda tokens, step: progress.update(bar, completed=step))
            else:
                budget = TokenBudget(TOKENS, lambda tokens, step: progress.update(bar, completed=tokens))
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(budget)
            trainer.train()
        return budget.tokens


def _wandb_run(output_dir: Path) -> wandb.Run:
    """Start a W&B run that needs no login, and keeps its files under `output_dir`."""
    os.environ.setdefault("WANDB_MODE", "offline")
    os.environ.setdefault("WANDB_SILENT", "true")
    for name in ("data", "cache", "config"):
        os.environ.setdefault(f"WANDB_{name.upper()}_DIR", str(output_dir.resolve() / "wandb" / name))
    project = os.environ.get("WANDB_PROJECT", "trl-grpo-guard")
    return wandb.init(project=project, name="desk-demo", dir=output_dir.resolve())


def cpu_settings() -> dict[str, Any]:
    """Settings of `GRPOConfig` for a tiny model on a CPU: 8 prompts of 8 rollouts a step, and no output."""
    renamed = hasattr(GRPOConfig, "activation_checkpointing")
    return {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing" if renamed else "gradient_checkpointing": False,
        "per_device_train_batch_size": 64,
        "num_generations": 8,
        "lr_scheduler_type": "constant",
        "max_steps": NO_STEP_LIMIT,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


class TokenBudget(TrainerCallback):
    """Stops a run once the model has generated `budget` tokens of its own. Tool replies do not count.

    With such a budget, a trainer that refills its batches gains nothing by it.
    It reads the logs, so it needs `logging_steps=1`. `on_progress` gets the tokens and the steps so far.
    """

    def __init__(self, budget: float, on_progress: Callable[[int, int], None]) -> None:
        self.tokens = 0
        self._budget = budget
        self._on_progress = on_progress

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "guard/tokens/generated" in logs:
            self.tokens = round(logs["guard/tokens/generated"])
        elif "completions/mean_length" in logs:
            self.tokens += round(logs["completions/mean_length"] * args.generation_batch_size)
        else:
            return
        self._on_progress(self.tokens, state.global_step)
        if self.tokens >= self._budget:
            control.should_training_stop = True


class Accident(TrainerCallback):
    """Three updates at 100 times the rate. It happens once, as a bad batch or a hardware fault would."""

    def __init__(self, after: int) -> None:
        self._after = after
        self._updates = 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._updates += 1
        if self._after < self._updates <= self._after + 3:
            for group in kwargs["optimizer"].param_groups:
                group["lr"] *= 100


def _comparison(scores: dict[str, Score], tickets: int, tokens: dict[str, int] | None = None) -> Table:
    """With `tokens`, also what each run spent, and each kind of ticket."""
    table = Table(f"On {tickets:,} held-out tickets", box=box.SIMPLE_HEAD)
    for name in scores:
        table.add_column(name, justify="right")
    table.add_row("pass@1", *(f"{score.pass_at_1:.2f}" for score in scores.values()), style="bold")
    if tokens is None:
        return table
    table.add_row("Handed to a person", *(f"{score.hand_offs:.2f}" for score in scores.values()))
    table.add_row("Tokens generated", *(f"{tokens.get(name, 0):,}" for name in scores), end_section=True)
    for kind, calls in PROCEDURES.items():
        table.add_row(f"{kind}, {len(calls.split())} calls", *(f"{each.by_kind[kind]:.2f}" for each in scores.values()))
    return table
