"""`grpo-guard doctor`: the checks on one batch, with no update."""

import dataclasses
import tempfile
from typing import TextIO

from ..core.text import printable
from . import console
from .build import build_trainer
from .errors import EXIT_PROBLEM_FOUND
from .recipe.load import Recipe

# A look at a recipe must not touch the run that it describes.
_NO_SIDE_EFFECTS = {
    "report_to": "none",
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "resume_from_checkpoint": None,
}


def doctor(recipe: Recipe, as_json: bool, out: TextIO) -> int:
    with tempfile.TemporaryDirectory(prefix="grpo-guard-doctor-") as folder:
        config = {**recipe.config, **_NO_SIDE_EFFECTS, "output_dir": folder}
        trainer = build_trainer(dataclasses.replace(recipe, config=config))
        findings = trainer.diagnose()
        trainer.accelerator.wait_for_everyone()
    is_main = trainer.is_world_process_zero()
    trainer.end()
    if not is_main:
        return 0
    healthy = not any(finding.is_problem for finding in findings)
    if as_json:
        print(console.as_json(findings, findings.verdict, healthy=healthy), file=out, flush=True)
    else:
        print(printable("\n\n".join(map(str, [*findings, findings.verdict]))), file=out, flush=True)
    return 0 if healthy else EXIT_PROBLEM_FOUND
