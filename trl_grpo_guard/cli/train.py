"""`grpo-guard train`."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..monitor.errors import NonFiniteWeightsError
from ..monitor.storage import FINDINGS_FILE, GUARD_DIR
from ..monitor.text import printable
from .build import build_trainer
from .errors import EXIT_PROBLEM_FOUND
from .fail_on import exit_code, failures
from .recipe.load import Recipe


def train(recipe: Recipe, fail_on: Sequence[str] = ()) -> int:
    trainer = build_trainer(recipe)
    args = trainer.args
    with suppress(NonFiniteWeightsError):  # It is reported as any other stop is.
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or None)
    # A stopped run has its checkpoint. Its weights are in doubt, so they are not saved or pushed as the result.
    if trainer.stopped_by is None:
        trainer.save_model(args.output_dir)
        if args.push_to_hub:
            on_hub = recipe.arguments.dataset_name and not Path(recipe.arguments.dataset_name).exists()
            trainer.push_to_hub(dataset_name=recipe.arguments.dataset_name if on_hub else None)
    trainer.accelerator.wait_for_everyone()
    is_main = trainer.is_world_process_zero()
    if is_main:
        wandb_run = _finish_wandb() if "wandb" in args.report_to else None
        print(printable(_results(trainer, wandb_run)), flush=True)
    trainer.accelerator.end_training()
    # The launcher kills every rank once one fails, so only the rank that reports may.
    if not is_main:
        return 0
    failed = failures(trainer.findings, trainer.verdict, fail_on) if trainer.verdict else []
    return exit_code(failed) or (EXIT_PROBLEM_FOUND if trainer.stopped_by else 0)


def _results(trainer: Any, wandb_run: str | None) -> str:
    folder, stop = Path(trainer.args.output_dir), trainer.stopped_by
    step, problems = trainer.state.global_step, sum(finding.is_problem for finding in trainer.findings)
    lines = [
        f"\nThe guard stopped the run at step {step}: {stop.code}." if stop else f"\nTraining finished at step {step}.",
        f"  {'Checkpoints' if stop else 'Model':<13}{folder}",
        *([f"  {'Best':<13}{trainer.best_checkpoint}"] if trainer.best_checkpoint else []),
        f"  {'Findings':<13}{folder / GUARD_DIR / FINDINGS_FILE} (warnings and errors: {problems})",
        f"  {'Report':<13}grpo-guard report {shlex.quote(str(folder))}",
    ]
    return "\n".join([*lines, f"  {'W&B':<13}{wandb_run}"] if wandb_run else lines)


def _finish_wandb() -> str | None:
    """Close the run now, so that W&B's summary comes before ours. Returns where the run is."""
    import wandb

    if wandb.run is None or wandb.run.disabled:
        return None
    location = str(Path(wandb.run.dir).parent) if wandb.run.offline else wandb.run.url
    wandb.finish()
    return location
