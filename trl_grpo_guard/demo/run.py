"""`grpo-guard demo`: stock TRL and the guard train the same desk agent, and are compared on held-out tickets."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from rich.console import Console
from transformers import AutoModelForCausalLM, PrinterCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

from ..adapters.grpo.guarded import GuardedGRPOTrainer
from ..adapters.logs.run import read_run
from ..config import GuardedGRPOConfig
from . import desk
from .budget import TokenBudget, cpu_settings
from .desk import settings
from .desk.evaluation import evaluate
from .desk.language import CachingTokenizer
from .display import INTRODUCTION, comparison, progress_bar

TOKENS = 150_000
LEARNING_RATE = 3e-4


def run_demo(output_dir: Path, steps: int | None, seed: int) -> None:
    """Give each trainer the same number of generated tokens, or else `steps` steps."""
    console = Console(markup=False, highlight=False)
    console.print(INTRODUCTION)
    disable_progress_bar()
    with console.status("Warm-starting a two-layer model"):
        folder = desk.build_model(str(output_dir / "warm-start"))
    tokenizer, tickets = CachingTokenizer.from_pretrained(folder), desk.build_dataset()
    config: dict[str, Any] = {**cpu_settings(), **settings.ROLLOUTS, "learning_rate": LEARNING_RATE, "seed": seed}
    config["max_steps"] = steps or config["max_steps"]
    arguments = {"processing_class": tokenizer, "train_dataset": tickets["train"], "environment_factory": desk.Desk}
    stock_dir, guard_dir = output_dir / "stock", output_dir / "guarded"

    with _default_environment(TRL_EXPERIMENTAL_SILENCE="1"):
        stock_model = AutoModelForCausalLM.from_pretrained(folder)
        stock = GRPOTrainer(stock_model, args=GRPOConfig(str(stock_dir), **config), **arguments)
        held_out = tickets["test"].to_list()
        scores = {"Warm start": evaluate(stock_model, tokenizer, held_out)}
        tokens = {"Stock TRL": _train(stock, "Stock TRL", steps, console)}
        stock.save_state()

        guard_config: dict[str, Any] = config | settings.ROUTING | {"output_dir": str(guard_dir), "report_to": "wandb"}
        with _wandb_run(output_dir) as wandb_dir:
            guard = GuardedGRPOTrainer(
                AutoModelForCausalLM.from_pretrained(folder),
                args=GuardedGRPOConfig(**guard_config),
                stage_func=desk.ticket_stages,
                behavior_funcs=[desk.handed_off],
                **arguments,
            )
            tokens["Guard"] = _train(guard, "Guard", steps, console)

    scores["Stock TRL"] = evaluate(stock_model, tokenizer, held_out)
    scores["Guard"] = evaluate(guard.model, tokenizer, held_out)
    console.print("", comparison(scores, tokens, len(held_out)))
    console.print(f"\nThe guard's ledger\n{guard.ledger}\n")
    console.print(f"Report:  {read_run(guard_dir).report(stock_dir)}", soft_wrap=True)
    console.print(f"W&B run: {wandb_dir}", soft_wrap=True)


def _train(trainer: Any, name: str, steps: int | None, console: Console) -> int:
    """Train with a progress bar in place of the log lines, and return the number of tokens generated."""
    with progress_bar(name, steps or TOKENS, console) as show:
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
