"""`grpo-guard doctor`: the checks before training, with no update."""

import dataclasses
import shlex
import sys
import tempfile
from pathlib import Path
from typing import TextIO

from ..monitor.text import printable
from . import console
from .build import build_trainer
from .errors import EXIT_PROBLEM_FOUND, naming
from .recipe.load import Recipe

# A look at a recipe must not touch the run that it describes.
_NO_SIDE_EFFECTS = {
    "report_to": "none",
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "resume_from_checkpoint": None,
}
_DEFAULT_OUTPUT_DIR = "trainer_output"  # as in transformers


def doctor(recipe: Recipe, as_json: bool, out: TextIO, rows: int | str | None, solution_column: str | None) -> int:
    output_dir = Path(recipe.config.get("output_dir") or _DEFAULT_OUTPUT_DIR).expanduser()
    if rows is not None:
        with naming("output_dir", OSError):
            output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="grpo-guard-doctor-") as folder:
        config = {**recipe.config, **_NO_SIDE_EFFECTS, "output_dir": folder}
        trainer = build_trainer(dataclasses.replace(recipe, config=config))
        trainer.args.output_dir = str(output_dir)  # Only an audit of rows writes there, into a new folder.
        try:
            found = trainer.diagnose(rows, solution_column)
        except KeyboardInterrupt:
            if rows is not None and trainer.is_world_process_zero():
                print("Interrupted. The same command goes on where the audit stopped.", file=sys.stderr)
            raise
        trainer.accelerator.wait_for_everyone()
    is_main = trainer.is_world_process_zero()
    trainer.accelerator.end_training()
    if not is_main:
        return 0
    if as_json:
        audit = {"audit": found.audit} if found.audit else {}
        print(console.as_json(found, found.verdict, healthy=found.healthy, **audit), file=out, flush=True)
    else:
        table = (found.audit or {}).get("table_file")
        report = f"\n\nAs a page: grpo-guard report {shlex.quote(str(Path(table).parent))}" if table else ""
        print(printable(f"{found}{report}"), file=out, flush=True)
    return 0 if found.healthy else EXIT_PROBLEM_FOUND
