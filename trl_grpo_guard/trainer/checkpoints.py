"""A run's checkpoints on disk: which are whole, which to resume from, and the record of its rollbacks.

transformers writes a checkpoint's files one by one, so a crash can leave any part.
"""

import json
import math
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import TrainerState, TrainingArguments

from ..monitor import storage
from ..monitor.decisions import Rollback
from ..monitor.errors import InputError
from ..monitor.findings import Finding
from ..monitor.storage import ARRAYS_FILE, STATE_FILE, WRONG_SHAPE, from_stored
from ..monitor.upgrades import upgraded_rollback

MANIFEST_FILE = "guard_manifest.json"
# A save of the guard's own is named `WHY-checkpoint-N`, which transformers neither rotates nor resumes.
INTERRUPTED, STOPPED = "interrupted", "stopped"
# Only what a resume reads is judged. Callbacks, other tools and macOS put files of their own beside these.
_WEIGHTS = (
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|([^/]+/)?adapter_model\.(safetensors|bin)"
    r"|pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin|/(\.metadata|\w+\.distcp))"
)
_OPTIMIZER = r"optimizer(_\d+)?(_rank\d+)?(\.pt|\.bin|/(\.metadata|\w+\.distcp))"
_DEEPSPEED = r"global_step\d+/\w+_states\.pt"
_RANDOM_STATE = r"rng_state(_\d+)?\.pth"
_TRAINER_STATE = "trainer_state.json"
_NEEDED = re.compile(
    "|".join([_WEIGHTS, _OPTIMIZER, _DEEPSPEED, _RANDOM_STATE, _TRAINER_STATE, STATE_FILE, ARRAYS_FILE])
    + r"|(scheduler|scaler)\.pt|latest|(config|([^/]+/)?adapter_config|entropy_ctrl_state)\.json"
)
_ZIPPED = (".pt", ".pth", ".bin", ".npz")
_MOST_CHECKSUMMED = 2**28  # bytes of one checkpoint, which take about a second
# Runs a function once on each node that holds checkpoints, and gives every rank all the results.
EachNode = Callable[[Callable[[], Any]], list[Any]]
Judge = Callable[[Path], str | None]


def begin_saving(checkpoint: Path) -> None:
    """A folder that is written over can hold whole files from two different saves, which only a marker can show."""
    storage.write_json(checkpoint / MANIFEST_FILE, {"complete": False})


def finish_saving(checkpoint: Path, **marks: bool) -> None:
    try:
        if sizes := _needed_files(checkpoint):  # Another run in the same folder may have rotated it out.
            storage.write_json(checkpoint / MANIFEST_FILE, {"complete": True, "files": sizes, **marks})
    except Exception:
        (checkpoint / MANIFEST_FILE).unlink(missing_ok=True)  # With none, it is judged as one of stock TRL is.
        raise


def _manifest(checkpoint: Path) -> dict[str, Any]:
    with suppress(OSError, *WRONG_SHAPE):
        return storage.read_json(checkpoint / MANIFEST_FILE)
    return {}


def was_overwritten(checkpoint: Path) -> bool:
    """Whether stock TRL has since saved into the folder, which leaves the guard's files of an earlier run in it."""
    with suppress(OSError, StopIteration, *WRONG_SHAPE):
        if _manifest(checkpoint)["files"][_TRAINER_STATE] != (checkpoint / _TRAINER_STATE).stat().st_size:
            history = json.loads((checkpoint / _TRAINER_STATE).read_bytes())["log_history"]
            return not any(key.startswith("guard/") for key in next(row for row in history[::-1] if "loss" in row))
    return False


def has_guard_state(checkpoint: Path) -> bool:
    return (checkpoint / STATE_FILE).exists() and not was_overwritten(checkpoint)


def find_damage(checkpoint: Path, needs_optimizer: bool) -> str | None:
    """What is wrong with the checkpoint, or `None`. State from a later release raises `NewerFormatError`."""
    for name in (STATE_FILE, MANIFEST_FILE):
        try:
            stored = storage.read_json(checkpoint / name) if (checkpoint / name).exists() else {}
        except storage.NewerFormatError:
            raise
        except (ValueError, RecursionError):
            return f"{name} cannot be read"
    if stored.get("complete") is False:
        return "its save was cut short"
    if not isinstance(listed := stored.get("files", {}), dict):
        return f"{MANIFEST_FILE} cannot be read"

    listed = {} if was_overwritten(checkpoint) else listed
    sizes = _needed_files(checkpoint)
    required = {_TRAINER_STATE: _TRAINER_STATE, "the weights": f"{_WEIGHTS}|{_DEEPSPEED}"}
    if needs_optimizer and not listed:
        required["the optimizer state"] = f"{_OPTIMIZER}|{_DEEPSPEED}"
        required |= {"the scheduler state": f"scheduler.pt|{_DEEPSPEED}", "the random state": _RANDOM_STATE}
    for what, pattern in required.items():
        if not any(re.fullmatch(pattern, name) for name in sizes):
            return f"it lacks {what}"
    for name in filter(_NEEDED.fullmatch, listed):
        if name not in sizes:
            return f"it lacks {name}"
    for name in sizes:
        if not _is_whole(checkpoint / name, listed.get(name)):
            return f"{name} is cut short or corrupt"
    # The other ranks wait meanwhile. Smallest first, so that as many as can be are covered.
    archives = sorted((name for name in sizes if name.endswith(_ZIPPED)), key=sizes.__getitem__)
    for name, so_far in zip(archives, accumulate(sizes[name] for name in archives), strict=True):
        if so_far <= _MOST_CHECKSUMMED and not _passes_checksums(checkpoint / name):
            return f"{name} is cut short or corrupt"
    return None


def _needed_files(checkpoint: Path) -> dict[str, int]:
    """Their sizes, by name."""
    paths = {path.relative_to(checkpoint).as_posix(): path for depth in ("*", "*/*") for path in checkpoint.glob(depth)}
    return {
        name: path.stat().st_size for name, path in sorted(paths.items()) if _NEEDED.fullmatch(name) and path.is_file()
    }


def _is_whole(path: Path, size: int | None) -> bool:
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
            shards = content.get("weight_map", {}).values() if path.name.endswith(".index.json") else ()
            keys = {"global_step"} if path.name == _TRAINER_STATE else set()
            return keys <= content.keys() and all((path.parent / shard).is_file() for shard in shards)
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt"):
                return True
        if path.suffix in _ZIPPED:
            zipfile.ZipFile(path).close()  # One that was cut short has no index.
    except OSError as error:
        if isinstance(error, PermissionError):
            raise
        return False
    except Exception:  # Each format has its own family of errors.
        return False
    return size is None or path.stat().st_size == size


def _passes_checksums(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:
        return False


def checkpoints_in(output_dir: Path, why: str = "") -> dict[int, Path]:
    """By step, oldest first. With `why`, those that were set aside for that reason."""
    name = f"{why}-checkpoint" if why else "checkpoint"
    matches = ((re.fullmatch(rf"{name}-(\d+)", path.name), path) for path in output_dir.glob(f"{name}-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match and path.is_dir()))


def resumable_in(output_dir: Path) -> dict[int, Path]:
    """Those that stock TRL would choose from. Only where there are none, saves on a crash that were found sound."""
    on_a_crash = checkpoints_in(output_dir, INTERRUPTED).items()
    return checkpoints_in(output_dir) or {step: path for step, path in on_a_crash if _manifest(path).get("sound")}


def nothing_to_resume(asked: bool | str | Path, output_dir: Path) -> str | None:
    """The message, if so."""
    if not isinstance(asked, bool):
        return None if Path(asked).is_dir() else f"resume_from_checkpoint: there is no folder {asked}."
    lack = f"No valid checkpoint found for resume_from_checkpoint: there is no checkpoint in {output_dir}."
    if resumable_in(output_dir):
        return None
    if aside := checkpoints_in(output_dir, INTERRUPTED) | checkpoints_in(output_dir, STOPPED):
        lack += f" The weights in {aside[max(aside)]} are not known to be good; to resume from them, name that folder."
    return f"{lack} Leave it unset to start anew."


@dataclass
class RunCheckpoints:
    """The engine's `Checkpoints`, as transformers lays them out. The folder may also hold those of another run."""

    folder: Path
    limit: int | None = None  # the trainer's `save_total_limit`, where the guard cannot spare a checkpoint from it
    on_each_node: EachNode = lambda action: [action()]
    sets_aside: bool = False  # whether the adapter can save under a name of its own
    is_save_due: Callable[[], bool] = lambda: False  # whether stock TRL would save at this step
    last_save: Path | None = None  # as planned for a stop
    _saved: dict[int, Path] = field(default_factory=dict)

    def path_at(self, step: int, why: str = "") -> Path:
        return self.folder / (f"{why}-checkpoint-{step}" if why else f"checkpoint-{step}")

    def note_saved(self, step: int) -> None:
        self._saved = self.own() | {step: self.path_at(step)}

    def note_resumed(self, step: int, checkpoint: Path) -> None:
        is_here = checkpoint.resolve().parent == self.folder.resolve()
        earlier = {at: path for at, path in checkpoints_in(self.folder).items() if at <= step and is_here}
        self._saved = {step: checkpoint} | earlier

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

    def _save_would_cost(self, step: int) -> bool:
        kept = self.newest_until(step)
        newest_first = list(reversed(self.own().values()))
        return kept is not None and 0 < (self.limit or 0) <= newest_first.index(kept) + 1

    def whole_until(self, step: int) -> tuple[int, Path] | None:
        candidates = ((at, path) for at, path in reversed(self.on_each_node(self.own)[0].items()) if at <= step)
        return next(((at, path) for at, path in candidates if not self._damage_anywhere(path, True)), None)

    def choose(self, asked: bool | str | Path, needs_optimizer: bool, load: Judge) -> tuple[Path, dict[str, str]]:
        """The checkpoint to resume from, and the damaged ones that were moved aside, with what was wrong with them.

        All ranks call `load` with each one whose files are whole, until it finds nothing wrong.
        """
        if all(lacks := self.on_each_node(partial(nothing_to_resume, asked, self.folder))):
            raise InputError(lacks[0])
        if not isinstance(asked, bool):
            if damage := self._damage_anywhere(Path(asked), needs_optimizer) or load(Path(asked)):
                raise InputError(
                    f"The checkpoint {asked} is damaged: {damage}. It was left as it is. With "
                    "resume_from_checkpoint=True, the newest whole checkpoint is taken."
                )
            return Path(asked), {}

        by_step = dict(item for found in self.on_each_node(lambda: resumable_in(self.folder)) for item in found.items())
        damaged: dict[Path, str] = {}
        for _, checkpoint in sorted(by_step.items(), reverse=True):
            if damage := self._damage_anywhere(checkpoint, needs_optimizer) or load(checkpoint):
                damaged[checkpoint] = damage
            else:
                return checkpoint, {self._move_aside_everywhere(path): reason for path, reason in damaged.items()}
        reasons = "".join(f" {path.name} is damaged: {reason}." for path, reason in damaged.items())
        raise InputError(
            f"No valid checkpoint found in {self.folder}.{reasons} Leave resume_from_checkpoint unset to start anew."
        )

    def _damage_anywhere(self, checkpoint: Path, needs_optimizer: bool) -> str | None:
        found = self.on_each_node(
            lambda: find_damage(checkpoint, needs_optimizer) if checkpoint.is_dir() else "it is missing"
        )
        places = [f" on node {node}" if len(found) > 1 else "" for node in range(len(found))]
        return next((damage + place for damage, place in zip(found, places, strict=True) if damage), None)

    def _move_aside_everywhere(self, checkpoint: Path) -> str:
        moved = self.on_each_node(partial(move_aside, checkpoint, "damaged"))
        return str(next(filter(None, moved), checkpoint))


def set_aside(saved: Path, target: Path) -> None:
    """An earlier save of that name is kept too."""
    if target.exists():
        move_aside(target, "earlier")
    with suppress(FileNotFoundError):  # Another node that shares the folder has moved it.
        saved.rename(target)


def move_aside(checkpoint: Path, why: str) -> Path | None:
    """`None` if it is gone already, as when two nodes share the folder."""
    names = (f"{why}-{checkpoint.name}" + (f".{n}" if n else "") for n in count())
    with suppress(FileNotFoundError):
        return checkpoint.rename(next(path for name in names if not (path := checkpoint.with_name(name)).exists()))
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
        rollbacks = [from_stored(Rollback, upgraded_rollback(each)) for each in storage.read_json(path)["rollbacks"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except storage.NewerFormatError:
        raise
    except WRONG_SHAPE:
        return move_aside(path, "damaged") or path
    return rollbacks


def rollbacks_apply_to(checkpoint: Path, rollbacks: Sequence[Rollback]) -> bool:
    """A run without the guard may have reused the folder. Its checkpoint counts only if a rollback went back to it."""
    if has_guard_state(checkpoint):
        return True
    record = checkpoint.parent / storage.GUARD_DIR / storage.ROLLBACKS_FILE
    was_there = record.exists() and (checkpoint / _TRAINER_STATE).stat().st_mtime <= record.stat().st_mtime
    return was_there and Path(rollbacks[-1].checkpoint).name == checkpoint.name


def forget_rollbacks(folder: Path) -> None:
    for name in (storage.ROLLBACKS_FILE, storage.ABANDONED_DIR):
        move_aside(folder / storage.GUARD_DIR / name, "earlier")


def clear_abandoned(folder: Path, rollbacks: Sequence[Rollback], may_delete: bool, asked: Path | None) -> None:
    """A later resume must not take a checkpoint from the steps that a rollback gave up, unless it names it."""
    for step, checkpoint in checkpoints_in(folder).items():
        if not has_guard_state(checkpoint) or (asked is not None and checkpoint.resolve() == asked.resolve()):
            continue
        if any(
            each.to_step < step <= each.from_step for each in rollbacks[_rollbacks_before(checkpoint, len(rollbacks)) :]
        ):
            aside = move_aside(checkpoint, "abandoned")  # in one move, so that a kill leaves no part of it
            if may_delete and aside:
                shutil.rmtree(aside, ignore_errors=True)


def _rollbacks_before(checkpoint: Path, if_unknown: int) -> int:
    try:
        return len(storage.read_json(checkpoint / STATE_FILE)["monitor"].get("rollbacks", []))
    except (OSError, *WRONG_SHAPE):
        return if_unknown


def check_resume(
    args: TrainingArguments, state: TrainerState, optimizer: torch.optim.Optimizer | None, lowered: float = 1.0
) -> list[Finding]:
    """For the start of training, before anything is saved. `lowered` is what rollbacks have done to the rate."""
    if not state.global_step:
        return _not_resumed(args)
    rates = [
        float(group["initial_lr"]) for group in (optimizer.param_groups if optimizer else ()) if "initial_lr" in group
    ]
    if not rates or any(math.isclose(rate, args.learning_rate * share) for share in (1, lowered) for rate in rates):
        return []
    finding = Finding(
        "resume.ignored",
        "info",
        state.global_step,
        f"learning_rate={args.learning_rate:g} has no effect, as the resume restored the schedule of the checkpoint.",
        {"summary": f"its peak is {max(rates):g}."},
        "to change the rate of a resumed run, set resume_learning_rate.",
        subject="learning_rate",
    )
    return [finding]


def _not_resumed(args: TrainingArguments) -> list[Finding]:
    asked: object = args.resume_from_checkpoint
    existing = checkpoints_in(Path(str(args.output_dir)))
    # `True` in a script that is also used for the first start asks for nothing until there is a checkpoint.
    if not asked or str(asked).lower() == "false" or (str(asked).lower() == "true" and not existing):
        return []
    at_risk = (
        f", and will write over or rotate out the {len(existing)} checkpoints in {args.output_dir}" if existing else ""
    )
    finding = Finding(
        "resume.ignored",
        "warning",
        0,
        f"resume_from_checkpoint is set on the config, but the run starts from step 0{at_risk}.",
        {"summary": "train() does not read that field of the config."},
        "stop the run now, and call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).",
    )
    return [finding]
