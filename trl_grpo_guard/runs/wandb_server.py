"""Runs on a W&B server, through the public client. Nothing is ever written there."""

import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from .rows import Entry, Note
from .wandb_files import COMPLETIONS, FAILED, history_entries, summary_note

TIMEOUT_SECONDS = 12  # for one request with its retries. A path of three parts may take two requests.
_MOST_TABLES, _DOWNLOADS_AT_ONCE = 1000, 8
_PATH = re.compile(r"(?P<project>[\w-]+/[^/\\]+?)(?:/(?:(?P<kind>runs|sweeps)/)?(?P<id>[\w-]+))?/?")
_PAGE = re.compile(
    r"/(?P<project>[\w-]+/[^/]+)(?:/(?P<kind>runs|sweeps)/(?P<id>[\w-]+)(?:/.*)?|/(?:workspace|table))?/?"
)
_CLOUD_HOSTS = {"wandb.ai", "forge.coreweave.com"}
# To W&B, "crashed" is a run that fell silent. In its file that is one with no exit code.
_ENDINGS = {"finished": Note(state="finished"), "killed": Note(state="interrupted"), "failed": FAILED}


class ServerError(ValueError):
    """The server has refused, or has no such run."""


class NoAnswerError(ServerError):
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
        if not (page := _PAGE.fullmatch(path)):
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
        self._ended: dict[str, list[Entry]] = {}

    def runs_at(self, address: Address) -> list[Any]:
        with explained(address):
            self._require_own_host(address)
            self._api.flush()
            if address.id is None:
                runs = list(self._api.runs(address.project))
            else:
                runs = self._run_or_sweep(f"{address.project}/{address.id}", address.kind)
        if not runs:
            raise ServerError(f"{address.given} has no runs on W&B.")
        return runs

    def entries(self, run: Any, with_completions: bool) -> list[Entry]:
        path = "/".join(run.path)
        if run.state in _ENDINGS and path in self._ended:
            return self._ended[path]
        media = Path(_downloads().name, run.id)
        rows = list(run.scan_history(min_step=self._next_call.get(path, 0), page_size=10_000))
        new = [entry for row in rows for entry in history_entries(row, media)]
        tables = [entry.table for entry in new if isinstance(entry, Note) and entry.table]
        wanted = {key: file for key, file in tables if key != COMPLETIONS}  # Each holds all that the one before did.
        completions = [file for key, file in tables if key == COMPLETIONS and with_completions]
        completions = completions[:: len(completions) // _MOST_TABLES + 1]
        files = {*wanted.values(), *completions}
        _download(run, [file.relative_to(media).as_posix() for file in files], media)
        history = self._history.setdefault(path, [])
        history += [
            entry for entry in new if not (isinstance(entry, Note) and entry.table and entry.table[1] not in files)
        ]
        if rows:
            self._next_call[path] = int(rows[-1].get("_step", len(rows) - 1)) + 1
        ending = _ENDINGS.get(run.state, Note())
        whole = [Note(settings=dict(run.config), state="running"), *history, summary_note(run.summary_metrics), ending]
        if run.state in _ENDINGS:
            self._ended[path] = whole
        else:
            self._ended.pop(path, None)  # It may have been resumed.
        return whole

    @cached_property
    def _api(self) -> Any:
        import wandb

        return wandb.Api(timeout=TIMEOUT_SECONDS)

    def _run_or_sweep(self, path: str, kind: str | None) -> list[Any]:
        if kind != "sweeps":
            try:
                return [self._api.run(path)]
            except Exception as error:
                if kind is None and "Could not find" in str(error):
                    with suppress(Exception):
                        return list(self._api.sweep(path).runs)
                raise
        return list(self._api.sweep(path).runs)

    @staticmethod
    def _require_own_host(address: Address) -> None:
        """A link must not decide where the user's key is sent."""
        import wandb

        ours = urlsplit(os.environ.get("WANDB_BASE_URL") or wandb.setup().settings.base_url).netloc
        hosts = {re.sub(r"^(api|app|www)\.", "", host) for host in (ours, address.host or ours)}
        if len(hosts) > 1 and not hosts <= _CLOUD_HOSTS:
            raise ServerError(
                f"{address.given} is on {address.host}, and W&B is set up for {ours}. If that is your server, set "
                "WANDB_BASE_URL to it and run `wandb login`."
            )


@contextmanager
def explained(address: Address) -> Iterator[None]:
    """W&B's client has no one class for a missing login, a refusal, a missing run and a server out of reach."""
    try:
        yield
    except ServerError:
        raise
    except Exception as error:
        local = "" if address.host else "There is no such file or folder, so it was taken for a path on W&B. "
        is_silent = "did not respond in time" in str(error)  # The client blames its own service.
        cause = f"the server gave no answer in {TIMEOUT_SECONDS} s" if is_silent else str(error).strip().rstrip(".")
        raise (NoAnswerError if is_silent else ServerError)(
            f"Could not read {address.given} from W&B: {cause:.300}. {local}"
            "Check the path, the network and `wandb login`."
        ) from error


def _download(run: Any, names: list[str], folder: Path) -> None:
    """A table that does not come is named later, as one that could not be read."""
    with suppress(Exception), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        # `map` cancels the rest once one has failed.
        list(pool.map(lambda file: file.download(folder, replace=True).close(), run.files(names) if names else []))


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    """It is deleted when Python exits."""
    return tempfile.TemporaryDirectory(prefix="grpo-guard-")
