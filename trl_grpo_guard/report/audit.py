"""A diagnosis: its files in `OUTPUT_DIR/guard/audits`, and its text for the terminal, a notebook and the page."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..monitor import storage
from ..monitor.findings import Finding, Findings
from ..monitor.snapshot import Verdict
from ..monitor.text import html_table, printable
from ..monitor.upgrades import stored_verdict
from ..monitor.verdict import issues_of
from .files import keep_off_the_hub
from .rendering import render_page, save_page

if TYPE_CHECKING:
    import pandas

AUDITS_DIR = "audits"
AUDIT_FILE = "audit.json"
TABLE_FILE = "rows.csv"
_PAGE_FILE = "report.html"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SHOWN_TASKS = 20
_SHOWN_ROWS = 8


class Diagnosis(Findings):
    """The findings of `diagnose()`.

    Attributes:
        verdict: The verdict that they lead to.
        healthy: Whether the run could be judged, and has no warning or error.
        rows: With `rows=`, a table with a line for each audited row.
        audit: With `rows=`, the audit's figures and examples, as plain data.
        stages: Where the run has stages or hints, the `task`, `kind`, `number`, `rollouts` and `pass_rate` of each.
    """

    verdict: Verdict
    healthy: bool
    rows: "pandas.DataFrame | None" = None
    audit: dict[str, Any] | None = None
    stages: Sequence[Mapping[str, Any]] = ()

    def __str__(self) -> str:
        audit = ["\n".join(_audit_lines(self.audit))] if self.audit else []
        stages = ["\n".join(_stage_lines(self.stages))] if self.stages else []
        return printable("\n\n".join([*audit, *stages, *map(str, self._by_urgency()), str(self.verdict)]))

    def _repr_html_(self) -> str:
        audit = ""
        if self.audit:
            shares = [(name, share["rows"], _share(share)) for name, share in self.audit["shares"].items()]
            audit = html_table(["status", "rows", "share"], shares, "\n".join(_remarks(self.audit)))
        if self.stages:
            rates = [(each["task"], f"{each['kind']} {each['number']}", _pass_rate(each)) for each in self.stages]
            audit += html_table(["task", "stage or hint", "passes"], rates, "Stages and hints")
        return self.verdict._repr_html_() + self._by_urgency()._repr_html_() + audit

    def _by_urgency(self) -> Findings:
        return Findings(issue.finding for issue in issues_of(self, self.verdict))


def new_audit_folder(output_dir: Path) -> Path:
    """Make the next numbered folder, so that no audit replaces another."""
    keep_off_the_hub(output_dir)
    root = output_dir / storage.GUARD_DIR / AUDITS_DIR
    root.mkdir(parents=True, exist_ok=True)
    number = max((int(folder.name) for folder in storage.numbered(root)), default=0)
    while True:
        number += 1
        with suppress(FileExistsError):  # Another audit has just taken it.
            (root / str(number)).mkdir()
            return root / str(number)


def write_audit(folder: Path, found: Diagnosis, rows: "pandas.DataFrame", audit: Mapping[str, Any]) -> None:
    if "task" in rows:  # A spreadsheet would run text that starts as a formula does.
        is_formula = rows["task"].str.lstrip(" ").str.startswith(_FORMULA_STARTS)
        rows = rows.assign(task=rows["task"].mask(is_formula, "'" + rows["task"]))
    rows.to_csv(folder / TABLE_FILE, index=False, float_format="%.6g", lineterminator="\r\n", errors="backslashreplace")
    findings = [finding.to_dict() for finding in found]
    stored = {"healthy": found.healthy, "findings": findings, "verdict": asdict(found.verdict), "audit": audit}
    stored["stages"] = found.stages
    storage.write_json(folder / AUDIT_FILE, stored, version=5)


def find_audit(path: Path) -> Path | None:
    """Return the folder of the audit that `path` names, or of the latest one of the run that it names."""
    with suppress(OSError, RuntimeError, ValueError):  # Whoever reads it as a run says what is wrong with the path.
        path = path.expanduser()
        if path.name in (AUDIT_FILE, TABLE_FILE) and path.is_file() and path.resolve().parent.parent.name == AUDITS_DIR:
            path = path.parent
        roots = [path / storage.GUARD_DIR / AUDITS_DIR, path if path.name == AUDITS_DIR else path / AUDITS_DIR]
        folders = [folder for root in roots for folder in reversed(storage.numbered(root))]
        if path.resolve().parent.name == AUDITS_DIR or (path / TABLE_FILE).is_file():
            folders.insert(0, path)
        return next((folder for folder in folders if (folder / AUDIT_FILE).is_file()), None)
    return None


def read_audit(folder: Path) -> Diagnosis:
    path = folder / AUDIT_FILE
    try:
        stored = storage.read_json(path)
        found = Diagnosis(Finding(**finding) for finding in stored["findings"])
        found.verdict = stored_verdict(stored["verdict"], found)
        found.healthy = stored["healthy"]
        found.audit = stored["audit"]
        found.stages = stored.get("stages", ())
        str(found)  # It raises where a figure is missing.
    except storage.NewerFormatError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not the result of `doctor --rows`.") from error
    return found


def write_page(found: Diagnosis, folder: Path) -> Path:
    assert found.audit is not None
    status = "ok" if found.healthy else found.verdict.status
    page = render_page(
        "audit.html.jinja",
        has_charts=False,
        found=found,
        issues=issues_of(found, found.verdict),
        audit=found.audit,
        status=status,
        remarks=_remarks(found.audit) + _stage_lines(found.stages),
        commonest=_commonest(found.audit),
        pass_mark=_pass_mark(found.audit),
        share_text=_share,
    )
    return save_page(folder / _PAGE_FILE, page)


def _audit_lines(audit: Mapping[str, Any]) -> list[str]:
    of = f" of {audit['dataset_rows']:,}" if audit["dataset_rows"] else ""
    shown = [name for name, share in audit["shares"].items() if share["rows"] or name != "unscored"]
    lines = [f"Audit of {audit['rows']:,}{of} rows, with {audit['group_size']} rollouts each. {_pass_mark(audit)}"]
    for name in shown:
        lines.append(f"  {name:<10}{audit['shares'][name]['rows']:>7,}  {_share(audit['shares'][name])}")
        for example in audit["examples"][name][:1]:
            lines.append(f"{'':<21}row {example['row']}: {_end(example['prompt'])} -> {_end(example['completion'])}")
    tasks = audit["tasks"][:_SHOWN_TASKS]
    if tasks:
        more = f" (the largest {len(tasks)} of {audit['task_count']:,})" if audit["task_count"] > len(tasks) else ""
        lines += ["", f"By task{more}:", f"  {'':<26}{'rows':>6}  " + "".join(f"{name:<17}" for name in shown).rstrip()]
        for task in tasks:
            cells = "".join(f"{_share(task['shares'][name]):<17}" for name in shown).rstrip()
            lines.append(f"  {_end(task['task'], 21):<26}{task['rows']:>6,}  {cells}")
    lines += ["", *_remarks(audit)]
    files = {"Table": audit.get("table_file"), "Useful rows": audit.get("useful_file")}
    return lines + [f"{title}: {path}" for title, path in files.items() if path]


def _stage_lines(stages: Sequence[Mapping[str, Any]]) -> list[str]:
    by_task: dict[str, list[str]] = {}
    for each in stages:
        by_task.setdefault(each["task"], []).append(f"{each['kind']} {each['number']}: {_pass_rate(each)}")
    lines = [f"  {_end(task, 21) + '  ' if task else ''}{', '.join(rates)}" for task, rates in by_task.items()]
    return ["The share of rollouts that pass each stage and hint:", *lines] if lines else []


def _pass_rate(stage: Mapping[str, Any]) -> str:
    return f"{stage['pass_rate']:.0%} of {stage['rollouts']}"


def _remarks(audit: Mapping[str, Any]) -> list[str]:
    waste = audit["waste"]
    lengths = audit["lengths"]
    lines = [f"No signal: {waste['groups']:.0%} of groups, with {waste['tokens']:.0%} of the generated tokens."]
    if waste["planned_rollouts"]:
        lines[0] += (
            f" At that rate, {waste['wasted_rollouts']:,} of the {waste['planned_rollouts']:,} planned rollouts "
            f"({waste['wasted_tokens']:,} tokens) would teach nothing."
        )
    if audit["useful_without_a_pass"]:
        count = audit["useful_without_a_pass"]
        lines.append(f"  In {count:,} of the useful rows no rollout passed, so they only rank failures.")
    lines += [f"  {advice}" for advice in audit["advice"]]
    if lengths:
        cap = f" at the cap of {lengths['cap']:,}" if lengths["cap"] else ""
        lines.append(
            f"Completions: the median has {lengths['median']:,} tokens, the 90th percentile {lengths['p90']:,} and the "
            f"longest {lengths['longest']:,}; {lengths['truncated']:.0%} are cut off{cap}."
        )
    lines += _prompt_lines(audit["prompts"], audit["rows"])
    if audit["rewards"]:
        shares = ", ".join(f"{reward['name']} {reward['share']:.0%}" for reward in audit["rewards"])
        lines.append(f"Share of the advantage: {shares}.")
    return lines


def _commonest(audit: Mapping[str, Any]) -> str:
    name = max(audit["shares"], key=lambda name: audit["shares"][name]["rows"])
    return f"{audit['shares'][name]['share']:.0%} of the rows are {name}."


def _pass_mark(audit: Mapping[str, Any]) -> str:
    guess = "" if audit["pass_mark_is_given"] else " (a guess, as success_threshold is not set)"
    return f"A reward of {audit['pass_mark']:.3g} is a pass{guess}."


def _share(share: Mapping[str, float]) -> str:
    return f"{share['share']:.0%} ({100 * share['low']:.0f}-{share['high']:.0%})"


def _prompt_lines(prompts: Mapping[str, Any], rows: int) -> list[str]:
    context = f", in a context of {prompts['context']:,}" if prompts["context"] else ""
    lines = [
        f"Prompts: the longest has {prompts['longest']:,} tokens{context}.",
        f"  Duplicates of an earlier prompt: {_rows(prompts['duplicates'], prompts['compared'])}.",
        f"  Too long: {_rows(prompts['too_long'], rows)}.",
    ]
    if prompts["no_room"]["count"]:
        lines.append(f"  No room for a completion of full length: {_rows(prompts['no_room'], rows)}.")
    leaks = prompts["hold_their_answer"]
    if leaks is not None:
        by_chance = prompts["hold_another_answer"]
        if leaks["count"] > by_chance + 2 * math.sqrt(by_chance * (1 - by_chance / rows)):
            chance = f"; chance accounts for about {by_chance:,}" if by_chance else ""
            lines.append(f"  The answer stands in the prompt: {_rows(leaks, rows)}{chance}.")
        else:
            lines.append("  No sign that prompts give their answer away.")
    return lines


def _rows(named: Mapping[str, Any], among: int) -> str:
    count = named["count"]
    rows = named["rows"][:_SHOWN_ROWS]
    if not count:
        return f"0 of {among:,}"
    listed = ", ".join(map(str, rows)) + (", ..." if count > len(rows) else "")
    return f"{count:,} of {among:,} ({'rows' if count > 1 else 'row'} {listed})"


def _end(text: str, characters: int = 70) -> str:
    """Return the end of the text, quoted and on one line, so that it cannot pass for a line of the guard's."""
    return repr(text if len(text) <= characters else f"...{text[-characters:]}")
