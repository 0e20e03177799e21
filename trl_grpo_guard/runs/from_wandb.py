"""Reads W&B's runs, from their files or from a server, and the tables that they name. Nothing is ever written there."""

import os
import re
import struct
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from multiprocessing import TimeoutError as NotInTime
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..monitor.findings import stored_finding
from ..monitor.snapshot import Snapshot
from ..monitor.storage import WRONG_SHAPE, load_json
from ..monitor.upgrades import stored_verdict
from .entries import Entry, Note, ended_with, to_row
from .folders import opened
from .log import Log

MAGIC = b":W&B\xe1\xbe\x00"
COMPLETIONS = "completions"
FINDINGS = "guard/findings"
LINKS = "guard/links"
TIMEOUT_SECONDS = 12  # for one request with its retries. A path of three parts may take two requests.

# A `.wandb` file, for which W&B has no Python API, holds protobuf records in LevelDB's log format.
_BLOCK_BYTES = 32_768
_HEADER = struct.Struct("<IHB")  # CRC-32 of the kind and the data, the data's length, the kind
_WHOLE = 1
_FIRST = 2
_LAST = 4
_NO_RECORD = b"\xff"  # Protobuf cannot decode it.
_ITEMS_OF_A_TIMING = 5  # itself, the trainer's step, and W&B's count, run time and clock

# To W&B, "crashed" is a run that fell silent. In its file that is one with no exit code.
_ENDINGS = {
    "finished": Note(state="finished"),
    "killed": Note(state="interrupted"),
    "failed": Note(state="crashed", error="a non-zero exit code"),
}
_EXIT_CODES = {0: "finished", 255: "killed"}
_ROWS_A_REQUEST = 5000
_MOST_TABLES = 1000
_DOWNLOADS_AT_ONCE = 8
_PATH = re.compile(r"(?P<project>[\w-]+/[^/\\]+?)(?:/(?:(?P<kind>runs|sweeps)/)?(?P<id>[\w-]+))?/?")
_PAGE = re.compile(
    r"/(?P<project>[\w-]+/[^/]+)(?:/(?P<kind>runs|sweeps)/(?P<id>[\w-]+)(?:/.*)?|/(?:workspace|table))?/?"
)
_CLOUD_HOSTS = {"wandb.ai", "forge.coreweave.com"}


def read_wandb_file(file: IO[bytes], path: Path) -> Iterator[Entry]:
    """From where `file` stands. It is left at the end of the last whole record."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    for payload in _payloads(file):
        try:
            record = Record.FromString(payload)
        except DecodeError:
            yield Note(remark="Part of the W&B file is damaged, and was passed over.")
            continue
        kind = record.WhichOneof("record_type")
        # Most records are one of TRL's timings, or an update of the summary. Decoding them would take the most time.
        if kind == "history":
            items = record.history.item
            if len(items) > _ITEMS_OF_A_TIMING or not (b"profiling/" in payload and b"global_step" in payload):
                cells = {item.key or ".".join(item.nested_key): _decoded(item.value_json) for item in items}
                yield from _history_entries(cells, path.parent / "files")
        elif kind == "run":
            yield Note(settings=_values(record.run.config.update), state="running")
        elif kind == "config":
            yield Note(settings=_values(record.config.update))
        elif kind == "summary" and (b"train_runtime" in payload or b"guard/verdict" in payload):
            yield _summary_note(_values(record.summary.update))
        elif kind == "exit":
            code = record.exit.exit_code
            yield _ENDINGS[_EXIT_CODES[code]] if code in _EXIT_CODES else ended_with(f"exit code {code}")


def _payloads(file: IO[bytes]) -> Iterator[bytes]:
    """Each record's bytes, or `_NO_RECORD` for a damaged block. A record may span blocks, in chunks."""
    position = done = max(file.tell(), len(MAGIC))
    file.seek(position)
    chunks: list[bytes] = []
    while True:
        room = _BLOCK_BYTES - position % _BLOCK_BYTES
        block = file.read(room)
        end = 0
        while end + _HEADER.size <= len(block):
            checksum, size, kind = _HEADER.unpack_from(block, end)
            start = end + _HEADER.size
            end = start + size
            if len(block) < end <= room:  # The rest has not been written yet.
                break
            chunk = block[start:end]
            if zlib.crc32(chunk, zlib.crc32(bytes([kind]))) != checksum:
                chunks = []
                if checksum or size or kind:  # Zeros are padding.
                    yield _NO_RECORD
                break
            if kind in (_WHOLE, _FIRST):
                chunks = [chunk]
            elif chunks:
                chunks.append(chunk)
            if kind in (_WHOLE, _LAST) and chunks:
                yield b"".join(chunks)
                chunks = []
                done = position + end
        if len(block) < room:
            break
        position += room
    file.seek(done)


def _decoded(value: str) -> Any:
    """`to_row` reads a number from its text, which is quicker."""
    return load_json(value) if value.startswith(('"', "{")) else value


def _values(items: Any) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): load_json(item.value_json) for item in items if item.key != "_wandb"}


def _history_entries(cells: Mapping[str, Any], media: Path) -> Iterator[Entry]:
    """One row of a run's history, and the tables that it names, which are files under `media`."""
    yield to_row(cells.items())
    for key in (COMPLETIONS, FINDINGS, LINKS):
        table = cells.get(key)
        if not isinstance(table, dict):  # A file has it flat, and the server nested.
            table = {"path": cells.get(f"{key}.path"), "nrows": cells.get(f"{key}.nrows")}
        if table.get("path") and table.get("nrows") != 0:
            name = PurePosixPath(str(table["path"]))
            if name.is_relative_to("media") and ".." not in name.parts:
                yield Note(table=(key, media / name))


def _summary_note(summary: Mapping[str, Any]) -> Note:
    """transformers sends its totals to the summary, and not to the history."""
    headline = str(summary.get("guard/verdict", ""))
    return Note(state="finished" if "train_runtime" in summary else None, headline=headline)


def read_completion_tables(log: Log) -> tuple[list[dict[str, list[Any]]], list[str]]:
    """The columns of each step's last table, as TRL's own files keep only the last, and what could not be read."""
    by_step = {}
    lost = 0
    for path in log.tables[COMPLETIONS]:
        try:
            rows = _table_rows(path)
            table = {name: [row[name] for row in rows] for name in rows[0] if name not in ("image", "images")}
            table["step"] = [int(step) for step in table["step"]]  # Early releases of TRL made it text.
            by_step[table["step"][0]] = table | _with_chats(table["prompt"], table["completion"])
        except (OSError, *WRONG_SHAPE):
            lost += 1
    return list(by_step.values()), [f"{lost} of W&B's tables of completions"] if lost else []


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


def add_guard_tables(log: Log) -> None:
    """Give the log the findings that the guard sent, and its verdict if the run has finished."""
    try:
        for row in _table_rows(log.tables[FINDINGS][-1]) if FINDINGS in log.tables else []:
            evidence = {"summary": row["evidence"], "since_step": row.pop("since_step", row["step"])}
            log.findings.append(stored_finding(row | {"evidence": evidence}))
        if LINKS in log.tables and log.finished and log.headline:
            rows = _table_rows(log.tables[LINKS][-1])
            links = [{"name": row["link"], "status": row["status"], "detail": row["detail"]} for row in rows]
            # The tables hold no more of a verdict than the first format did.
            verdict = stored_verdict({"step": log.last_step, "headline": log.headline, "links": links}, log.findings)
            log.snapshot = Snapshot(log.last_step, log.max_steps or 0, "finished", log.written_at, verdict)
    except (OSError, *WRONG_SHAPE):
        log.damaged.append("the guard's tables in W&B")


def _table_rows(path: Path) -> list[dict[str, Any]]:
    with opened(path) as file:
        table = load_json(file.read().decode(errors="replace"))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


class NoAnswerError(ValueError):
    """Asking for another run would only take as long again."""


class Address(NamedTuple):
    given: str
    project: str  # with its entity
    kind: str | None  # "runs" or "sweeps", where it is known
    id: str | None
    host: str | None = None


def address_of(given: str) -> Address | None:
    """`None` for what is, or looks like, a place on this machine."""
    if given.startswith(("http://", "https://")):
        url = urlsplit(given)
        path = url.path.removeprefix("/wandb") if url.hostname == "forge.coreweave.com" else url.path
        page = _PAGE.fullmatch(path)
        if not page:
            raise ValueError(f"{given} is not the URL of a W&B run, sweep or project.")
        return Address(given, unquote(page["project"]), page["kind"], page["id"], url.netloc)
    match = _PATH.fullmatch(given)
    if not match or Path(given.partition("/")[0]).exists() or re.search(r"\.[a-z]{2,7}$", given):
        return None
    return Address(given, match["project"], match["kind"], match["id"])


class Server:
    """Reading a run again asks only for the rows that are new."""

    def __init__(self) -> None:
        self._history: dict[str, list[Entry]] = {}
        self._next_call: dict[str, int] = {}
        self._states: dict[str, str] = {}

    def runs_at(self, address: Address) -> list[Any]:
        _require_own_host(address)
        with _explained(address):
            self._api.flush()
            runs = list(self._api.runs(address.project)) if address.id is None else self._run_or_sweep(address)
        if not runs:
            raise ValueError(f"{address.given} has no runs on W&B.")
        return runs

    def entries(self, run: Any, address: Address, with_completions: bool) -> list[Entry]:
        with _explained(address):
            path = "/".join(run.path)
            if run.state not in _ENDINGS or run.state != self._states.get(path):
                rows = _fetch_history(run, self._next_call.get(path, 0))
                self._history.setdefault(path, []).extend(_with_tables_fetched(run, rows, with_completions))
                self._states[path] = run.state
                if rows:
                    self._next_call[path] = int(rows[-1].get("_step", len(rows) - 1)) + 1
            start = Note(settings=dict(run.config), state="running")
            return [start, *self._history[path], _summary_note(run.summary_metrics), _ENDINGS.get(run.state, Note())]

    @cached_property
    def _api(self) -> Any:
        import wandb

        return wandb.Api(timeout=_timeout())

    def _run_or_sweep(self, address: Address) -> list[Any]:
        path = f"{address.project}/{address.id}"
        if address.kind == "sweeps":
            return list(self._api.sweep(path).runs)
        try:
            return [self._api.run(path)]
        except Exception as error:
            if address.kind is None and "Could not find" in str(error):
                with suppress(Exception):
                    return list(self._api.sweep(path).runs)
            raise


def _require_own_host(address: Address) -> None:
    """A link must not decide where the user's key is sent."""
    with _explained(address):
        import wandb

        ours = urlsplit(os.environ.get("WANDB_BASE_URL") or wandb.setup().settings.base_url).netloc
    hosts = {re.sub(r"^(api|app|www)\.", "", host) for host in (ours, address.host or ours)}
    if len(hosts) > 1 and not hosts <= _CLOUD_HOSTS:
        raise ValueError(
            f"{address.given} is on {address.host}, and W&B is set up for {ours}. If that is your server, set "
            "WANDB_BASE_URL to it and run `wandb login`."
        )


@contextmanager
def _explained(address: Address) -> Iterator[None]:
    """W&B's client has no one class for a missing login, a refusal, a missing run and a server out of reach."""
    try:
        yield
    except Exception as error:
        local = "" if address.host else "There is no such file or folder, so it was taken for a path on W&B. "
        # The client blames its own service.
        is_silent = isinstance(error, TimeoutError | NotInTime) or "did not respond in time" in str(error)
        cause = str(error).strip().rstrip(".")
        if is_silent:
            cause = f"the server gave no answer in {_timeout()} s, or only errors. WANDB_HTTP_TIMEOUT sets that limit"
        raise (NoAnswerError if is_silent else ValueError)(
            f"Could not read {address.given} from W&B: {cause:.300}. {local}"
            "Check the path, the network and `wandb login`."
        ) from error


def _timeout() -> int:
    from wandb.env import get_http_timeout

    return get_http_timeout(TIMEOUT_SECONDS)


def _fetch_history(run: Any, first_call: int) -> list[dict[str, Any]]:
    """The client's timeout does not hold for a run's history or its files: on a 503 it retries those for many minutes.

    So a pool waits for them. Its threads are daemons, and one that is left waiting does not hold up the exit.
    """
    with ThreadPool(1) as pool:
        scan = pool.apply_async(lambda: iter(run.scan_history(min_step=first_call, page_size=_ROWS_A_REQUEST)))
        seconds = _timeout()
        rows = scan.get(seconds)
        return list(iter(lambda: pool.apply_async(next, [rows, None]).get(seconds), None))


def _with_tables_fetched(run: Any, rows: list[dict[str, Any]], with_completions: bool) -> list[Entry]:
    """The entries of `rows`, which name only the tables that are worth downloading."""
    media = Path(_downloads().name, run.id)
    entries = [entry for row in rows for entry in _history_entries(row, media)]
    tables = [entry.table for entry in entries if isinstance(entry, Note) and entry.table]
    latest = {key: file for key, file in tables if key != COMPLETIONS}  # Each holds all that the one before did.
    completions = [file for key, file in tables if key == COMPLETIONS and with_completions]
    wanted = {*latest.values(), *completions[:: len(completions) // _MOST_TABLES + 1]}

    def download(file: Any) -> None:
        with suppress(Exception):  # A table that does not come is named when it cannot be read.
            file.download(media, replace=True).close()

    if wanted:
        # The same holds where the server does not list the files, or falls silent.
        with suppress(Exception), ThreadPool(_DOWNLOADS_AT_ONCE) as pool:
            files = list(run.files([file.relative_to(media).as_posix() for file in wanted]))
            downloads = pool.imap_unordered(download, files)
            for _ in files:
                downloads.next(_timeout())
    return [
        entry for entry in entries if not (isinstance(entry, Note) and entry.table and entry.table[1] not in wanted)
    ]


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """It is deleted when Python exits."""
    return tempfile.TemporaryDirectory(prefix="grpo-guard-")
