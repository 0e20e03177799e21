"""Several stored runs, ranked."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor import storage
from ..monitor.text import html_table
from ..report.ranking import UNREADABLE, rank
from .reading import Found, LogReader, Unreadable
from .run import Run
from .stored_log import StoredLog

if TYPE_CHECKING:
    import pandas

Place = str | os.PathLike[str]


class Runs(list[Run]):
    """What [`read_runs`] returns: the runs that could be read, the best first."""

    def __init__(self, runs: dict[str, Run], unreadable: dict[str, str], folder: Path) -> None:
        self._ranking = rank([run.as_entrant(name) for name, run in runs.items()], unreadable)
        self.by_name, self._folder = runs, folder
        super().__init__(runs[each.name] for each in self._ranking.entrants)

    @property
    def table(self) -> "pandas.DataFrame":
        """`run`, `status`, `headline`, `score`, `best_step`, and a column for each setting that differs.

        Where the runs' rewards differ, `rewards` names them, and only runs that agree in it are in order. The runs that
        could not be read come last, with the status "unreadable" and the reason for a headline.
        """
        import pandas

        return pandas.DataFrame(self.records()).astype({"score": float, "best_step": "Int64"})

    def report(self) -> Path:
        """Write the page that compares the runs, and return its path."""
        return self.write_page(is_live=False)

    def __str__(self) -> str:
        return str(self._ranking)

    def _repr_html_(self) -> str:
        table = self.table
        return html_table(list(table), table.itertuples(index=False), "\n".join(self.notes()))

    # The rest is for the command, and is no part of the public interface.

    def notes(self) -> list[str]:
        return [*(note for league in self._ranking.leagues for note in league.notes), *self._ranking.notes]

    def write_page(self, is_live: bool) -> Path:
        from ..report.comparison import write_comparison

        return write_comparison(self._ranking, self._folder / storage.GUARD_DIR / "runs.html", is_live)

    def records(self) -> list[dict[str, Any]]:
        ranking, records = self._ranking, []
        for each in ranking.entrants:
            verdict = each.verdict
            record = {"run": each.name, "status": verdict.status, "headline": verdict.headline, "score": each.score}
            record["best_step"] = verdict.best and verdict.best.step
            record |= {"rewards": each.rewards} if len(ranking.leagues) > 1 else {}
            settings = {name: values.get(each.name) for name, values in ranking.settings.items()}
            records.append(record | {f"{'config.' * (name in record)}{name}": v for name, v in settings.items()})
        return records + [{"run": n, "status": UNREADABLE, "headline": why} for n, why in ranking.unreadable.items()]


def read_runs(*paths: Place | Iterable[Place], reward_key: str | None = None) -> Runs:
    """Read several runs, judge each, and rank them. This imports neither torch nor TRL.

    Args:
        paths: Each is what [`read_run`] takes, a folder of runs, a log of several runs, a project or sweep on a W&B
            server, or a list of these.
        reward_key: The column that holds the reward, as for [`read_run`].

    Raises:
        ValueError: None of the runs could be read.
    """
    places = [each for path in paths for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    reader = LogReader(reward_key)
    return to_runs([judged(found) for place in places for found in reader.read(place)], places)


def judged(found: Found, earlier: Run | None = None) -> Run | Unreadable:
    """`earlier` is the same run as it was last read."""
    try:
        return Run(found, earlier) if isinstance(found, StoredLog) else found
    except ValueError as error:
        return Unreadable(found.place, error)


def to_runs(found: Sequence[Run | Unreadable], places: Sequence[Place]) -> Runs:
    errors = [each.error for each in found if isinstance(each, Unreadable)]
    if len(errors) == len(found):
        more = f" None of the {len(errors) - 1} others could be read either." * (len(errors) > 1)
        raise ValueError(f"{errors[0]}{more}" if errors else "Give at least one path.")
    names = _short_names([each.place for each in found])
    named = dict(zip(names, found, strict=True))
    runs = {name: each for name, each in named.items() if isinstance(each, Run)}
    unreadable = {name: str(each.error) for name, each in named.items() if isinstance(each, Unreadable)}
    return Runs(runs, unreadable, _page_folder(places))


def _short_names(places: list[str]) -> list[str]:
    """Without the folders that all of them share, and numbered where they are the same."""
    folders = [Path(place).parent for place in places if Path(place).is_absolute()]
    shared = os.path.join(os.path.commonpath(folders), "") if folders else ""
    seen, names = Counter[str](), []
    for name in (place.removeprefix(shared) for place in places):
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _page_folder(places: Sequence[Place]) -> Path:
    """The folder that was given, or that holds all that was given, or else the working directory."""
    paths = [path.resolve() for place in places if os.path.exists(path := Path(place).expanduser())]
    if len(places) == len(paths) == 1 and paths[0].is_dir():
        return paths[0]
    return paths[0].parent if len({path.parent for path in paths}) == 1 else Path.cwd()
