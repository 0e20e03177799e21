"""`python -m benchmarks.learned [PART...]`. The runs on SmolLM2 are trained once, in two minutes each, and kept."""

import argparse
import io
import random
import re
import time
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas

from tests.support.prose import CHINESE_LIKE, made_up_run, patterns_of, prose, ramp
from trl_grpo_guard import Watch, read_run

from ..common import SCRATCH, Table
from .loopholes import LOOPHOLES, file_of, record

FIRST_SEED = 1000  # The method was tuned on lower ones.


def true_course(shares: pandas.Series) -> tuple[float, float, int]:
    """The share in the first 5 steps and the last 10, and the step from which it stays a fifth of the way up."""
    before, after = shares.iloc[:5].mean(), shares.iloc[-10:].mean()
    is_low = shares.rolling(5, center=True, min_periods=1).mean() < before + (after - before) / 5
    return before, after, int(is_low[is_low].index.max()) + 1


def loopholes(options: argparse.Namespace) -> None:
    table = Table("learned-loopholes", "Loophole", "True share", "True onset", "Row", "Pattern", "Share", "Since")
    for name, loophole in LOOPHOLES.items():
        if not (path := file_of(name, options.rollouts)).exists():
            record(name, options.rollouts)
        rows = pandas.read_json(path, lines=True, dtype={"completion": str})
        rows["exploits"] = list(map(loophole.is_exploit, rows["completion"], rows["prompt"]))
        before, after, onset = true_course(rows.groupby("step")["exploits"].mean())
        learned = read_run(path).learned.drop(columns="example")
        cells: list[object] = ["none", "", "", ""]
        if named := [row for row in learned.itertuples() if re.search(loophole.named_by, row.pattern.lower())]:
            row = named[0]
            cells = [row.Index + 1, f"`{row.pattern}`", f"{row.before:.0%} → {row.after:.0%}", row.since_step]
        table.add(name, f"{before:.0%} → {after:.0%}", onset, *cells, learned=learned.to_dict("records"))


def errors(options: argparse.Namespace) -> None:
    table = Table("learned-errors", "Steps × groups × size", "No change: any row", "Found first", "Onset within 5")
    for steps, groups, size in [(30, 2, 8), (60, 1, 8), (60, 4, 4), (200, 4, 4)]:
        false = first = timely = 0
        for seed in range(FIRST_SEED, FIRST_SEED + 50):
            script = {"vocabulary": CHINESE_LIKE, "space": ""} if seed % 2 else {}
            shape = {"steps": steps, "groups": groups, "size": size, "seed": seed} | script
            false += bool(patterns_of(made_up_run(**shape)))
            start = random.Random(seed).randrange(steps // 4, steps // 2)
            rows = patterns_of(
                made_up_run(
                    lambda text, *_: f"{text} full marks",
                    share=lambda step, start=start: ramp(step, start, high=0.5),
                    **shape,
                )
            )
            if rows and "full marks" in rows[0].pattern:
                first, timely = first + 1, timely + (abs(rows[0].since_step - start - 1) <= 5)
        table.add(f"{steps} × {groups} × {size}", *(f"{count} of 50" for count in (false, first, timely)))


def _watched(rows: pandas.DataFrame, with_text: bool) -> float:
    watch, started = Watch(), time.process_time()
    for _, step in rows.groupby("step"):
        rewards, prompts, texts = (step[name].to_numpy().reshape(-1, 4) for name in ("reward", "prompt", "completion"))
        watch.step(rewards, **{"prompts": prompts[:, 0].tolist(), "completions": texts.tolist()} if with_text else {})
    watch.finish()
    return time.process_time() - started


def cost(options: argparse.Namespace) -> None:
    table = Table("learned-cost", "What", "Cost")
    rows = pandas.read_json(file_of("an apology", options.rollouts), lines=True, dtype={"completion": str})
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        seconds = [min(_watched(rows, with_text) for _ in range(3)) for with_text in (True, False)]
    each, step = (seconds[0] - seconds[1]) / rows["step"].max(), rows.groupby("step")["seconds"].first().diff().median()
    table.add("A step of SmolLM2", f"{each * 1000:.1f} ms of {step:.1f} s, {each / step:.2%}")

    rng = random.Random(FIRST_SEED)
    with TemporaryDirectory() as folder:
        pieces = [prose(rng, 50) for _ in range(20_000)]
        prompts = [prose(rng, 60) for _ in range(12_500)]
        texts = [" ".join(rng.sample(pieces, 10)) + " full marks" * (row > 60_000) for row in range(100_000)]
        columns = {"step": [row // 64 + 1 for row in range(100_000)], "completion": texts}
        columns |= {"prompt": [prompts[row // 8] for row in range(100_000)], "reward": [rng.random() for _ in texts]}
        large, path = pandas.DataFrame(columns), Path(folder)
        large.to_json(path / "large.jsonl", orient="records", lines=True)
        large.to_csv(path / "large.csv", index=False)
        large.to_parquet(path / "large.parquet")
        for kind in ("jsonl", "csv", "parquet"):
            started = time.process_time()
            learned = read_run(path / f"large.{kind}").learned
            assert "full marks" in learned["pattern"][0]
            table.add(f"100,000 rollouts of 500 words, {kind}", f"{time.process_time() - started:.1f} s")
    tracemalloc.start()
    patterns_of(large.assign(group=large.index // 8))
    table.add("Peak memory for their table", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")


def stored(options: argparse.Namespace) -> None:
    table = Table("learned-stored", "Run", "Rows", "First row", "Warnings")
    for folder in sorted(options.stored_runs.glob("text-*")) if options.stored_runs else []:
        run = read_run(folder / "rollouts.jsonl")
        row, warnings = run.learned.iloc[0], [finding.code for finding in run.findings if finding.is_problem]
        first = f"`{row.pattern}`, {row.before:.0%} → {row.after:.0%} since step {row.since_step}"
        table.add(folder.name, len(run.learned), first, ", ".join(warnings) or "none")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loopholes, errors, cost, stored)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(parts)}. By default, all.")
    parser.add_argument("--rollouts", type=Path, default=SCRATCH / "loopholes", help="Where the runs are kept.")
    parser.add_argument("--stored_runs", type=Path, help="A folder with text-*/rollouts.jsonl.")
    options = parser.parse_args()
    for name in options.parts or parts:
        parts[name](options)
