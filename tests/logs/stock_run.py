"""A run of stock TRL that leaves its log in every form."""

import contextlib
import shutil
from pathlib import Path

import wandb
from transformers import PrinterCallback

from tests.reporting.offline_wandb import private_wandb
from tests.support.tiny import make_trainer


def train_into_every_form(root, options):
    """`root/run` gets the console, the trainer's state, the completions, TensorBoard's events and W&B's folder."""
    logging = {"log_completions": True, "report_to": ["tensorboard", "wandb"], "num_completions_to_print": 0}
    with private_wandb(root / "home", WANDB_MODE="offline"):
        trainer = make_trainer(root, stock=True, **options | logging)
        trainer.add_callback(PrinterCallback)
        with (root / "run/console.txt").open("w") as console, contextlib.redirect_stdout(console):
            trainer.train()
        offline = Path(wandb.run.dir).parent
        wandb.finish()
    shutil.copytree(offline, root / "run/wandb" / offline.name, ignore=shutil.ignore_patterns("logs"))
    trainer.save_state()
    return trainer
