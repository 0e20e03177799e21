"""The tables of a W&B run: TRL's completions, and the findings and links that the guard sent."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor.findings import Finding, stored_finding
from ..monitor.snapshot import Snapshot
from ..monitor.storage import WRONG_SHAPE, load_json
from ..monitor.upgrades import stored_verdict
from ..report.runs import StoredRun
from . import files
from .completions import as_completions
from .stored_log import StoredLog
from .wandb_files import COMPLETIONS, FINDINGS, LINKS

if TYPE_CHECKING:
    import pandas


def read_wandb_completions(log: StoredLog) -> "pandas.DataFrame":
    """As `read_completions`. The last table of a step stands, as it does among TRL's files."""
    by_step, lost = {}, 0
    for path in log.tables.get(COMPLETIONS, []):
        try:
            table = _columns(path)
            table["step"] = [int(step) for step in table["step"]]  # Early releases of TRL made it text.
            by_step[table["step"][0]] = table | _with_chats(table["prompt"], table["completion"])
        except (OSError, *WRONG_SHAPE):
            lost += 1
    frame = as_completions(list(by_step.values()), {key for row in log.rows for key in row})
    frame.attrs["damaged"] = [f"{lost} of W&B's tables of completions"] if lost else []
    return frame


def _with_chats(prompts: list[Any], completions: list[Any]) -> dict[str, list[Any]]:
    """From 1.21 on, TRL sends a chat as JSON text. A completion is a chat only where its prompt is one."""
    columns: dict[str, list[Any]] = {"prompt": [], "completion": []}
    for prompt, completion in zip(prompts, completions, strict=True):
        chat = _as_chat(prompt)
        columns["prompt"].append(chat or prompt)
        columns["completion"].append((_as_chat(completion) or completion) if chat else completion)
    return columns


def _as_chat(text: Any) -> list[Any] | None:
    messages = load_json(text) if isinstance(text, str) and text.startswith("[{") else None
    is_chat = messages and all(isinstance(message, dict) and "role" in message for message in messages)
    return messages if is_chat else None


def read_guard_tables(log: StoredLog) -> StoredRun:
    """As `read_guard_files`, from what the guard's callback sent."""
    run = StoredRun(log.folder)
    try:
        run.findings = [_finding(row) for path in log.tables.get(FINDINGS, [])[-1:] for row in _rows(path)]
        links = [
            {"name": row["link"], "status": row["status"], "detail": row["detail"]}
            for path in log.tables.get(LINKS, [])[-1:]
            for row in _rows(path)
        ]
        if links and log.finished and log.headline:
            step = int(log.rows[-1]["step"])
            verdict = stored_verdict({"step": step, "headline": log.headline, "links": links}, run.findings)
            run.snapshot = Snapshot(step, log.max_steps or 0, "finished", log.written_at, verdict)
    except (OSError, *WRONG_SHAPE):
        return StoredRun(log.folder, damaged=["the guard's tables in W&B"])
    return run


def _finding(row: dict[str, Any]) -> Finding:
    evidence = {"summary": row["evidence"], "since_step": row.pop("since_step", row["step"])}
    return stored_finding(row | {"evidence": evidence})


def _rows(path: Path) -> list[dict[str, Any]]:
    with files.opened(path) as file:
        table = load_json(file.read().decode(errors="replace"))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def _columns(path: Path) -> dict[str, list[Any]]:
    rows = _rows(path)
    return {name: [row[name] for row in rows] for name in rows[0] if name not in ("image", "images")}
