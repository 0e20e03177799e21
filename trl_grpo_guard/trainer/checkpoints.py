"""A live run's checkpoints: which are its own, which to resume from, and the record of its rollbacks."""

import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState, TrainingArguments

from ..monitor import storage
from ..monitor.checkpoints import (
    TRAINER_STATE,
    are_of_two_runs,
    checkpoints_in,
    is_of_run,
    is_same_row,
    last_training_row,
    log_history,
    why_not_whole,
)
from ..monitor.decisions import Rollback
from ..monitor.errors import InputError
from ..monitor.findings import Finding, make_finding
from ..monitor.storage import WRONG_SHAPE
from ..monitor.upgrades import upgraded_rollback, upgraded_state
from ..routing.feeds import content_key

# A save of the guard's own is named `WHY-checkpoint-N`, which transformers neither rotates nor resumes.
INTERRUPTED, STOPPED, ABANDONED = "interrupted", "stopped", "abandoned"
# Runs a function once on each node that holds checkpoints, and gives every rank all the results.
EachNode = Callable[[Callable[[], Any]], list[Any]]


def save_guard_state(checkpoint: Path, state: dict[str, Any], trainer_state: TrainerState) -> None:
    storage.save_state(checkpoint, state | {"last_log": last_training_row(trainer_state.log_history)})


def save_successes(checkpoint: Path, successes: list[dict[str, Any]]) -> str:
    """Store those that are kept for rehearsal beside the rollout log, as a checkpoint may be uploaded.

    Return the file's name, which tells it from another run's. Files whose checkpoint is gone are deleted.
    """
    folder = checkpoint.parent / storage.GUARD_DIR / storage.SUCCESSES_DIR
    folder.mkdir(parents=True, exist_ok=True)
    step = checkpoint.name.rpartition("-")[2]
    for path in folder.iterdir():
        stored = re.fullmatch(r"step-(\d+)-[0-9a-f]{16}\.json", path.name)
        if stored and not any(checkpoint.parent.glob(f"*checkpoint-{stored[1]}")):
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


def _readable_state(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError, *WRONG_SHAPE):
        return load_guard_state(checkpoint) or {}
    return {}


def resumable_in(output_dir: Path) -> dict[int, Path]:
    """Those that stock TRL would choose from. Only where there are none, saves on a crash that were found sound."""
    on_a_crash = checkpoints_in(output_dir, INTERRUPTED).items()
    return checkpoints_in(output_dir) or {
        step: path for step, path in on_a_crash if _readable_state(path).get("is_sound")
    }


def nothing_to_resume(asked: bool | str | Path, output_dir: Path) -> str | None:
    """The message, if so."""
    if not isinstance(asked, bool):
        return None if Path(asked).is_dir() else f"resume_from_checkpoint: there is no folder {asked}."
    if resumable_in(output_dir):
        return None
    lack = f"No valid checkpoint found for resume_from_checkpoint: there is no checkpoint in {output_dir}."
    aside = checkpoints_in(output_dir, INTERRUPTED) | checkpoints_in(output_dir, STOPPED)
    if aside:
        lack += f" The weights in {aside[max(aside)]} are not known to be good; to resume from them, name that folder."
    return f"{lack} Leave it unset to start anew."


def resume_on_the_config(args: TrainingArguments) -> bool | str:
    """What `args.resume_from_checkpoint` asks for. A command line gives it as text."""
    asked = args.resume_from_checkpoint
    if not asked or str(asked).lower() in ("false", "none"):
        return False
    return True if str(asked).lower() == "true" else str(asked)


def checkpoint_to_resume(
    asked: bool | str | Path | None, args: TrainingArguments, on_each_node: EachNode
) -> bool | str | Path:
    """What the call of `train` asks for, or else the config. There, `True` also serves a script's first start."""
    if asked is not None:
        return asked
    asked = resume_on_the_config(args)
    if asked is True:
        return any(on_each_node(partial(_has_a_whole_one, Path(str(args.output_dir)))))
    return asked


def _has_a_whole_one(output_dir: Path) -> bool:
    return any(why_not_whole(path) is None for path in resumable_in(output_dir).values())


def _is_of_an_earlier_run(checkpoint: Path) -> bool:
    """Whether another run has saved a whole checkpoint into the folder since, though at a lower step."""
    whole = [path for path in checkpoints_in(checkpoint.parent).values() if why_not_whole(path) is None]
    latest = max(whole, key=lambda path: (path / TRAINER_STATE).stat().st_mtime_ns, default=checkpoint)
    return are_of_two_runs(log_history(checkpoint) or [], log_history(latest) or [])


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
                costs_last_good = good_until < step - 1 and self._save_would_cost(good_until)
                if costs_last_good or (not is_regular and (rotates or is_taken)):
                    return None
            return self.path_at(step, "" if is_regular else STOPPED)

        self.last_save = self.on_each_node(plan)[0]
        return self.last_save

    def whole_until(self, step: int) -> tuple[int, Path] | None:
        for at, path in reversed(self.on_each_node(self.own)[0].items()):
            if at <= step and not self._why_not_whole(path, with_optimizer=True):
                return at, path
        return None

    def choose(self, asked: bool | str | Path) -> tuple[Path, dict[Path, str]]:
        """Return the checkpoint to resume from, and the later ones that were passed over, each with the reason."""
        lacks = self.on_each_node(partial(nothing_to_resume, asked, self.folder))
        if all(lacks):
            raise InputError(lacks[0])
        if not isinstance(asked, bool):
            # Whatever else is wrong with a checkpoint that the user names, transformers decides if it will do.
            if all(self.on_each_node(lambda: log_history(Path(asked)) is None)):
                raise InputError(
                    f"{asked} is no whole checkpoint: it has no readable {TRAINER_STATE}. With "
                    "resume_from_checkpoint=True, the newest whole one is taken."
                )
            return Path(asked), {}

        on_any_node = self.on_each_node(partial(resumable_in, self.folder))
        by_step = {step: path for found in on_any_node for step, path in found.items()}
        passed_over: dict[Path, str] = {}
        for _, checkpoint in sorted(by_step.items(), reverse=True):
            lack = self._why_not_whole(checkpoint)
            if lack is None and self.on_each_node(partial(_is_of_an_earlier_run, checkpoint))[0]:
                lack = "it is of an earlier run in this folder, which you can resume by naming it"
            if lack is None:
                return checkpoint, passed_over
            passed_over[checkpoint] = lack
        reasons = "".join(f" {path.name} is not whole: {reason}." for path, reason in passed_over.items())
        raise InputError(
            f"No valid checkpoint found in {self.folder}.{reasons} Leave resume_from_checkpoint unset to start anew."
        )

    def _save_would_cost(self, step: int) -> bool:
        """Whether one more save would rotate out the newest checkpoint up to `step`."""
        kept = self.newest_until(step)
        newest_first = list(reversed(self.own().values()))
        return kept is not None and 0 < (self.limit or 0) <= newest_first.index(kept) + 1

    def _why_not_whole(self, checkpoint: Path, with_optimizer: bool = False) -> str | None:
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


def save_rollbacks(folder: Path, rollbacks: Sequence[Rollback]) -> None:
    guard, latest = folder / storage.GUARD_DIR, rollbacks[-1]
    abandoned = [row for row in storage.read_metrics(guard / storage.METRICS_FILE) if row["step"] > latest.to_step]
    storage.write_lines(guard / storage.ABANDONED_DIR / f"{len(rollbacks)}.jsonl", abandoned)
    storage.write_json(guard / storage.ROLLBACKS_FILE, {"rollbacks": [asdict(rollback) for rollback in rollbacks]})


def load_rollbacks(folder: Path) -> list[Rollback] | Path:
    """A file that cannot be read is moved aside, and its new path returned."""
    path = folder / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    try:
        return [storage.from_stored(Rollback, upgraded_rollback(each)) for each in storage.read_json(path)["rollbacks"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except storage.NewerFormatError:
        raise
    except WRONG_SHAPE:
        return move_aside(path, "unreadable") or path


def rollbacks_apply_to(checkpoint: Path, rollbacks: Sequence[Rollback]) -> bool:
    """A run without the guard may have reused the folder. Its checkpoint counts only if a rollback went back to it."""
    if _readable_state(checkpoint):
        return True
    record = checkpoint.parent / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    was_there = record.exists() and (checkpoint / TRAINER_STATE).stat().st_mtime <= record.stat().st_mtime
    return was_there and Path(rollbacks[-1].checkpoint).name == checkpoint.name


def forget_rollbacks(folder: Path) -> None:
    for name in (storage.ROLLBACKS_FILE, storage.ABANDONED_DIR):
        move_aside(folder / storage.GUARD_DIR / name, "earlier")


def clear_abandoned(folder: Path, rollbacks: Sequence[Rollback], may_delete: bool, asked: Path | None) -> None:
    """A later resume must not take a checkpoint from the steps that a rollback gave up, unless it names it."""
    for step, checkpoint in checkpoints_in(folder).items():
        giving_it_up = [number for number, each in enumerate(rollbacks) if each.to_step < step <= each.from_step]
        if not giving_it_up or (asked is not None and checkpoint.resolve() == asked.resolve()):
            continue
        state = _readable_state(checkpoint)
        # One that knows of the rollback was saved when those steps were run again.
        if state and len(state["monitor"].get("rollbacks", [])) <= giving_it_up[-1]:
            aside = move_aside(checkpoint, ABANDONED)  # in one move, so that a kill leaves no part of it
            if may_delete and aside:
                shutil.rmtree(aside, ignore_errors=True)


def ignored_learning_rate(
    args: TrainingArguments, step: int, optimizer: torch.optim.Optimizer | None, lowered: float = 1.0
) -> list[Finding]:
    """A note, if a resume has restored another rate than the config's. `lowered` is what rollbacks have done to it."""
    groups = optimizer.param_groups if optimizer and step else ()
    rates = [float(group["initial_lr"]) for group in groups if "initial_lr" in group]
    if not rates or any(math.isclose(rate, args.learning_rate * share) for share in (1, lowered) for rate in rates):
        return []
    return [make_finding("resume.ignored", step, "learning_rate", given=args.learning_rate, peak=max(rates))]
