"""What the guard tells the user: a cause, its evidence and its fix."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from .catalogue import wording
from .storage import from_stored, to_plain
from .text import html_table, private, redacted

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")

# Evidence under these keys quotes the dataset or the model, so it leaves the machine only with `log_completions`.
TEXT_EVIDENCE = ("samples", "worst_tokens", "traceback", "task", "slice")

_SHOWN_SAMPLES, _SHOWN_CHARACTERS = 2, 300
ROLLED_BACK = "guard.rolled_back"


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, or worth knowing about it.

    Attributes:
        code: A stable name such as `ratio.temperature`.
        severity: `"error"` when the run can learn nothing or the wrong thing, `"warning"`, or `"info"`.
        step: The optimizer step, counted from 1 as in the logs.
        message: What happened.
        evidence: The measurements. `evidence["summary"]` says them in a sentence.
        fix: What to change.
        subject: Tells apart findings of one code, such as those of two reward functions.
        magnitude: How bad it is. A finding that is still open repeats once this has doubled.
    """

    code: str
    severity: Severity
    step: int
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str = ""
    subject: str = ""
    magnitude: float | None = None

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"A finding's severity is one of {SEVERITIES}, not {self.severity!r}.")
        evidence = {"summary": self.evidence} if isinstance(self.evidence, str) else self.evidence
        object.__setattr__(self, "evidence", to_plain(evidence))
        for name in ("message", "fix", "subject"):  # A user's check may give a number or `None` for a text.
            value = getattr(self, name)
            object.__setattr__(self, name, "" if value is None else str(value))

    def is_named_by(self, names: Collection[str]) -> bool:
        """Whether `names` has its code, its severity or a lower one, as `stop_on` and `--fail_on` may."""
        return any(name in names for name in (self.code, *SEVERITIES[: SEVERITIES.index(self.severity) + 1]))

    @property
    def is_problem(self) -> bool:
        return self.severity != "info"

    @property
    def summary(self) -> str:
        """The evidence in one line, quoting no prompt or completion."""
        evidence = self._plain_evidence()
        return str(evidence.get("summary") or ", ".join(f"{key}={value}" for key, value in evidence.items()))

    @property
    def samples(self) -> list[dict[str, Any]]:
        """The rollouts that it quotes. A user's check may put anything under `evidence["samples"]`."""
        samples = self.evidence.get("samples") or []
        samples = samples if isinstance(samples, list) else [samples]
        return [sample if isinstance(sample, dict) else {"completion": sample} for sample in samples]

    @property
    def key(self) -> tuple[str, str]:
        """The same for all findings of one problem, with their text or without it."""
        subject, value = self.subject, self.evidence.get("task") or self.evidence.get("slice")
        if isinstance(value, str):
            subject = subject.replace(value, private(value))
        return self.code, redacted(subject)

    def without_text(self) -> "Finding":
        """As it may go to a tracker or into a checkpoint: with no prompt, completion or value of the dataset."""
        plain = self._plain_evidence()
        evidence = plain | {name: redacted(value) for name, value in plain.items() if isinstance(value, str)}
        message, fix = redacted(self.message), redacted(self.fix)
        return replace(self, message=message, evidence=evidence, fix=fix, subject=self.key[1])

    def _plain_evidence(self) -> dict[str, Any]:
        return {name: value for name, value in self.evidence.items() if name not in TEXT_EVIDENCE}

    def to_dict(self) -> dict[str, Any]:
        return to_plain(asdict(self))

    def __str__(self) -> str:
        lines = [f"[{self.severity}] {self.code} at step {self.step}", self.message]
        if self.summary:
            lines.append(f"Evidence: {self.summary}")
        lines += [f"Sample: {sample}" for sample in self._quoted_samples()]
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return Findings([self])._repr_html_()

    def _quoted_samples(self) -> list[str]:
        """Each on one line, so that a model's text cannot pass for a line of the guard's."""
        return [
            ", ".join(f"{key}={_quoted(value)}" for key, value in sample.items())
            for sample in self.samples[:_SHOWN_SAMPLES]
        ]


class Findings(list[Finding]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = [
            (f.step, f.severity, f.code, f.message, "\n".join([f.summary, *f._quoted_samples()]), f.fix) for f in self
        ]
        return html_table(
            ["step", "severity", "code", "what happened", "evidence", "fix"], rows, "" if self else "No findings."
        )


def make_finding(
    code: str, step: int, /, *cases: str | None, evidence: dict[str, Any] | None = None, **values: Any
) -> Finding:
    """Make a built-in finding, in the words of `catalogue.yaml`.

    Args:
        cases: Variants of the entry, laid over it in order. `None` is skipped.
        evidence: What the finding keeps beside its summary. The templates can use it too.
        values: What else the templates need. A value named `severity`, `subject`, `message`, `summary` or `fix` is
            taken as it is, in place of the entry's. `magnitude` goes into the finding.

    Example:

    ```python
    make_finding(
        "reward.unscored",
        step,
        "one_function",  # Its message is "The reward {subject!r} has never scored a rollout."
        subject="judge",
        groups=64,
        evidence={"samples": samples},
    )
    ```
    """
    evidence = evidence or {}
    entry = wording(code, *cases)
    texts = _Texts(entry, evidence | values)
    summary = {"summary": texts["summary"]} if texts["summary"] else {}
    return Finding(
        code,
        texts["severity"],
        step,
        texts["message"],
        summary | evidence,
        texts["fix"],
        texts["subject"],
        values.get("magnitude"),
    )


class _Texts(dict[str, Any]):
    """The given values, and for any other name the entry's template, filled in. A value is never read as a template."""

    def __init__(self, entry: dict[str, Any], values: dict[str, Any]) -> None:
        super().__init__(values)
        self._entry = entry

    def __missing__(self, name: str) -> str:
        return self._entry[name].format_map(self)


def stored_finding(stored: dict[str, Any]) -> Finding:
    """Raises `ValueError` for what is no finding. Up to format 4, a user's check could store a number as a text."""
    texts = [key for key in ("message", "fix", "subject") if isinstance(stored.get(key, ""), int | float | None)]
    from_stored(Finding, stored | dict.fromkeys(texts, ""))
    return Finding(**stored)


def start_of(finding: Finding) -> int:
    """The step at which the change began, where the finding says, or else its own."""
    since = finding.evidence.get("since_step")
    return since if type(since) is int else finding.step


@dataclass(frozen=True)
class PastRollback:
    """A rollback that was carried out, as the findings record it.

    Attributes:
        number: Counted from 1.
        began: The step at which the trouble began. `found` is the step at which it was found.
        cause: The message of the finding that set it off.
    """

    number: int
    began: int
    found: int
    to_step: int
    cause: str

    def added_to(self, headline: str, leads: bool = False) -> str:
        """Return the headline with a sentence on this rollback after it, or before it if that `leads`."""
        story = f"{self.cause} At step {self.found} the run was rolled back to step {self.to_step}."
        story = story[:1].lower() + story[1:]
        return f"{story} {headline[:1].upper()}{headline[1:]}" if leads else f"{headline} Earlier, {story}"


def past_rollbacks(findings: Sequence[Finding]) -> list[PastRollback]:
    rollbacks: list[PastRollback] = []
    for index, notice in enumerate(findings):
        if notice.code == ROLLED_BACK:
            named = [each for each in findings[:index] if each.code == notice.evidence.get("cause")]
            errors = [each for each in findings[:index] if each.severity == "error"]
            cause = (named or errors or [notice])[-1]
            number = len(rollbacks) + 1
            rollbacks.append(PastRollback(number, start_of(cause), cause.step, notice.step, cause.message))
    return rollbacks


def with_rollbacks(findings: Sequence[Finding]) -> list[tuple[Finding, PastRollback | None]]:
    """Pair each finding with the rollback that later abandoned its step, if one did."""
    later, pairs = past_rollbacks(findings), []
    for finding in findings:
        if finding.code == ROLLED_BACK:
            later = later[1:]
        pairs.append((finding, next((each for each in later if each.to_step < finding.step), None)))
    return pairs


def _quoted(value: object) -> str:
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        value = f"{value[: _SHOWN_CHARACTERS // 2]} … {value[-_SHOWN_CHARACTERS // 2 :]}"
    return f"{value:.3g}" if isinstance(value, float) else f"{value!r:.1000}"


_FREE_RETURNS = 3


@dataclass
class _Case:
    """The findings of one `Finding.key`. `returns` counts how often it has opened again, or turned into a note."""

    source: str
    latest: int  # index into the findings
    is_open: bool = True
    returns: int = 0


class FindingLog:
    """All findings so far, and which are still open. A source is the check or the part that can clear its findings."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._cases: dict[tuple[str, str], _Case] = {}

    @property
    def open(self) -> list[Finding]:
        return [self.findings[case.latest] for case in self._cases.values() if case.is_open]

    def open_by_source(self) -> dict[str, list[Finding]]:
        by_source: dict[str, list[Finding]] = {}
        for case in self._cases.values():
            if case.is_open:
                by_source.setdefault(case.source, []).append(self.findings[case.latest])
        return by_source

    def add(self, finding: Finding, source: str) -> None:
        """Open a finding. A repeat is added to `findings` only if it is news."""
        key = finding.key
        case = self._cases.get(key)
        if case is None:
            case = self._cases[key] = _Case(source, len(self.findings))
        else:
            earlier = self.findings[case.latest]
            has_turned = not case.is_open or (earlier.is_problem and not finding.is_problem)
            case.is_open = True
            # An error must not stand for a problem that is now only a warning.
            has_eased = (earlier.severity, finding.severity) == ("error", "warning")
            # A fault that comes and goes, or wavers between a warning and a note, is reported at growing intervals.
            quiet = case.returns >= _FREE_RETURNS and finding.step < earlier.step + 2 ** (case.returns + 2)
            if not (_is_worse(finding, earlier) or has_eased) and (quiet or not has_turned):
                return
            case.latest = len(self.findings)
            if has_turned:
                case.returns += 1
        self.findings.append(finding)

    def add_past(self, finding: Finding) -> None:
        """One that is already over."""
        self.findings.append(finding)

    def replace(self, source: str, current: Sequence[Finding]) -> None:
        """Take `current` as all that `source` now finds, which clears the rest of what it found before."""
        for key, case in self._cases.items():
            if case.is_open and case.source == source and all(each.key != key for each in current):
                case.is_open = False
        for finding in current:
            self.add(finding, source)

    def state_dict(self) -> dict[str, Any]:
        """Checkpoints get uploaded, so they hold no quoted text. `restore_text` takes it back from the run's files."""
        return {
            "findings": [finding.without_text().to_dict() for finding in self.findings],
            "cases": [asdict(case) for case in self._cases.values()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.findings = [stored_finding(finding) for finding in state["findings"]]
        cases = [from_stored(_Case, case) for case in state["cases"]]
        self._cases = {self.findings[case.latest].key: case for case in cases}

    def restore_text(self, stored: Sequence[Finding]) -> None:
        for index, full in enumerate(stored[: len(self.findings)]):
            if full.without_text() == self.findings[index].without_text():
                self.findings[index] = full


def _is_worse(finding: Finding, earlier: Finding) -> bool:
    if finding.severity != earlier.severity:
        return SEVERITIES.index(finding.severity) > SEVERITIES.index(earlier.severity)
    if finding.magnitude is None or earlier.magnitude is None:
        return False
    return finding.magnitude > earlier.magnitude and finding.magnitude >= 2 * earlier.magnitude
