"""A live run's checkpoints: which are its own, the guard's state in them, and those that it sets aside."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..monitor import storage
from ..monitor.checkpoints import (
    TRAINER_STATE,
    checkpoints_in,
    is_of_run,
    is_same_row,
    last_training_row,
    log_history,
    why_not_whole,
)
from ..monitor.storage import WRONG_SHAPE
from ..monitor.upgrades import upgraded_state
from ..routing.feeds import content_key

# A save of the guard's own is named `WHY-checkpoint-N`, which transformers neither rotates nor resumes.
INTERRUPTED, STOPPED, ABANDONED = "interrupted", "stopped", "abandoned"
# Runs a function once on each node that holds checkpoints, and gives every rank all the results.
EachNode = Callable[[Callable[[], Any]], list[Any]]


def save_guard_state(checkpoint: Path, state: dict[str, Any], trainer_state: TrainerState) -> None:
    storage.save_state(checkpoint, state | {"last_log": last_training_row(trainer_state.log_history)})


def save_successes(run_folder: Path, step: int, successes: list[dict[str, Any]]) -> str:
    """Store those that are kept for rehearsal beside the rollout log, as a checkpoint may be uploaded.

    Return the file's name, which tells it from another run's. Files whose checkpoint is gone are deleted.
    """
    folder = run_folder / storage.GUARD_DIR / storage.SUCCESSES_DIR
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        stored = re.fullmatch(r"step-(\d+)-[0-9a-f]{16}\.json", path.name)
        if stored and not any(run_folder.glob(f"*checkpoint-{stored[1]}")):
            path.unlink()
    name = f"step-{step}-{content_key(successes) % 2**64:016x}.json"
    storage.write_json(folder / name, {"successes": successes}, version=5)
    return name


def load_successes(checkpoint: Path, name: str | None) -> list[dict[str, Any]]:
    """None are left where the checkpoint was moved without its run's folder. The run then finds new ones."""
    with suppress(OSError, *WRONG_SHAPE):
        path = checkpoint.resolve().parent / storage.GUARD_DIR / storage.SUCCESSES_DIR / str(name)
        successes = storage.read_json(path)["successes"]
        if path.stem.endswith(f"{content_key(successes) % 2**64:016x}"):
            return successes
    return []


def load_guard_state(checkpoint: Path) -> dict[str, Any] | None:
    """`None` for a checkpoint of stock TRL, also where that was saved over one of the guard's."""
    stored = storage.load_state(checkpoint)
    if stored is None:
        return None
    stored = upgraded_state(stored, checkpoint)
    saved_with = last_training_row(log_history(checkpoint) or [])
    is_left_over = stored["last_log"] and saved_with and not is_same_row(stored["last_log"], saved_with)
    return None if is_left_over else stored


@dataclass
class RunCheckpoints:
    """The monitor's `Checkpoints`, as transformers lays them out. The folder may also hold those of another run."""

    folder: Path
    limit: int | None = None  # the trainer's `save_total_limit`, where the guard cannot spare a checkpoint from it
    on_each_node: EachNode = lambda action: [action()]
    sets_aside: bool = False  # whether a save can go under a name of the guard's own
    is_save_due: Callable[[], bool] = lambda: False  # whether stock TRL would save at this step
    last_save: Path | None = None  # as planned for a stop
    _saved: dict[int, Path] = field(default_factory=dict)

    def path_at(self, step: int, why: str = "") -> Path:
        return self.folder / (f"{why}-checkpoint-{step}" if why else f"checkpoint-{step}")

    def note_saved(self, step: int) -> None:
        self._saved = self.own() | {step: self.path_at(step)}

    def note_resumed(self, step: int, checkpoint: Path | None, history: Sequence[Mapping[str, Any]]) -> None:
        """`checkpoint` is the one that was loaded, where that is known."""
        self._saved = {
            at: path
            for at, path in checkpoints_in(self.folder).items()
            if at <= step and is_of_run(path, history) and not why_not_whole(path)
        }
        if checkpoint is not None:
            self._saved.setdefault(step, checkpoint)

    def own(self) -> dict[int, Path]:
        """By step, oldest first."""
        return {step: path for step, path in sorted(self._saved.items()) if path.is_dir()}

    def newest_until(self, step: int) -> Path | None:
        return next((path for at, path in reversed(self.own().items()) if at <= step), None)

    def plan_last_save(self, step: int, good_until: int, is_sound: bool) -> Path | None:
        def plan() -> Path | None:
            is_taken = self.path_at(step).exists() and step not in self.own()
            is_regular = self.is_save_due() or (is_sound and not is_taken)
            if not self.sets_aside:  # The trainer saves and rotates first, and only then can the folder be renamed.
                rotates = 0 < (self.limit or 0) <= len(checkpoints_in(self.folder))
                since_last_good = [at for at in self.own() if at > good_until]
                has_last_good = good_until < step - 1 and self.newest_until(good_until) is not None
                costs_last_good = has_last_good and 0 < (self.limit or 0) <= len(since_last_good) + 1
                if costs_last_good or (not is_regular and (rotates or is_taken)):
                    return None
            return self.path_at(step, "" if is_regular else STOPPED)

        self.last_save = self.on_each_node(plan)[0]
        return self.last_save

    def whole_until(self, step: int) -> tuple[int, Path] | None:
        for at, path in reversed(self.on_each_node(self.own)[0].items()):
            if at <= step and not self.why_not_whole(path, with_optimizer=True):
                return at, path
        return None

    def why_not_whole(self, checkpoint: Path, with_optimizer: bool = False) -> str | None:
        """What it lacks on any node."""
        lacks = self.on_each_node(partial(why_not_whole, checkpoint, with_optimizer))
        for node, lack in enumerate(lacks):
            if lack:
                return f"{lack} on node {node}" if len(lacks) > 1 else lack
        return None


def delete_checkpoint(checkpoint: Path) -> None:
    """A kill halfway leaves nothing that passes for a whole one."""
    with suppress(OSError):
        (checkpoint / TRAINER_STATE).unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


def set_aside(saved: Path, target: Path) -> None:
    """Rename a checkpoint. An earlier save of that name is kept too."""
    if target.exists():
        move_aside(target, "earlier")
    with suppress(FileNotFoundError):  # Another node that shares the folder has moved it.
        saved.rename(target)


def move_aside(path: Path, why: str) -> Path | None:
    """Rename it to `WHY-NAME`, and return that. `None` if it is gone already, as when two nodes share the folder."""
    names = (f"{why}-{path.name}.{number}" if number else f"{why}-{path.name}" for number in count())
    with suppress(FileNotFoundError):
        return path.rename(next(each for each in map(path.with_name, names) if not each.exists()))
    return None
