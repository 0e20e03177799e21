"""`diagnose()`: the checks on a sample of groups, the probes of the verifier and the audit of the rows. No update."""

import math
import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import pandas
from tqdm.auto import tqdm

from ..monitor.errors import InputError
from ..monitor.storage import to_plain
from ..report.audit_files import TABLE_FILE
from ..report.audit_view import Diagnosis, as_stored
from ..routing.groups import success_column
from .carried import with_reward_code
from .conclusion import MOST_GROUPS, conclude, fewest_groups, rare_faults, too_long_prompts
from .dataset import TrainingRows, rows_wanted
from .judgement import Outcome
from .progress import WITNESSES, Progress
from .protocols import Numbered, Trainer
from .rows import USEFUL, Graded, RowTally, grade
from .sampling import Sampler
from .shadow_grader import compare_with_shadow
from .summary import Setting, summarize
from .swap import SWAPPED_ROWS, swap_rows
from .verifier import find_solutions, most_scored, probe_verifier


def diagnose(trainer: Trainer, rows: object, solution_column: Any) -> Diagnosis:
    return _Examination(trainer, rows, solution_column).run()


class _Examination:
    def __init__(self, trainer: Trainer, rows: object, solution_column: Any) -> None:
        self._trainer, self._setup, self._ranks, self._watch = trainer, trainer.setup, trainer.ranks, trainer.watch
        self._facts, self._groups, self._step = trainer.watch.facts, trainer.setup.groups, trainer.setup.step
        self._wanted, self._solution_column = rows_wanted(rows), solution_column
        if self._wanted is None and not self._setup.has_dataset:
            raise InputError("rows='all' needs a train_dataset. An environment has no last task, so give a number.")
        with trainer.seeded():
            self._rows = TrainingRows(trainer, solution_column)
        if self._rows.count is not None:
            self._wanted = self._rows.count if self._wanted is None else min(self._wanted, self._rows.count)
        self._sampler, self._tally = Sampler(trainer), RowTally(self._facts)
        self._reading = find_solutions(self._facts, self._setup.reward_funcs, self._rows.first, solution_column)
        self._passes = most_scored(self._rows.first, self._reading.column)
        self._remarks: list[str] = []
        self._too_long: dict[int, int] = {}  # tokens, by row

    def run(self) -> Diagnosis:
        trainer = self._trainer
        self._watch.begin(self._step - 1, None)
        self._say(self._cost())
        with (
            trainer.seeded(self._setup.seed + self._ranks.index),
            trainer.ready(trainer.planned_steps(self._rows.count)),
        ):
            order = self._rows.one_pass()
            spare = chain(order, self._rows.over_and_over())
            progress = None if self._wanted == 0 else self._audit(islice(order, self._wanted), spare)
            self._complete_the_sample(spare)
            return self._conclude(self._check(), progress)

    @property
    def _most_sampled(self) -> int:
        """An audit samples no more than it was asked to, once that is enough to judge by."""
        return MOST_GROUPS if self._wanted == 0 else 0

    def _cost(self) -> str:
        size, scorer = self._facts.group_size or 1, self._trainer.new_scorer()
        sample = math.ceil(max(self._most_sampled, fewest_groups(size)) / self._groups)
        passes = [
            *self._passes,
            (2 * SWAPPED_ROWS, size),
            *[(min(WITNESSES, self._groups), size)] * (2 * (self._wanted != 0)),
        ]
        calls, made_up = map(sum, zip(*(scorer.cost(*each) for each in passes), strict=True))
        ranks = f" on each of {self._ranks.count} ranks" * (self._ranks.count > 1)
        if self._wanted is None:
            return (
                f"Each reward function will be called once{ranks} for every {self._groups} rows of the stream, and at "
                f"most {calls:,} times more on {made_up:,} completions that test it."
            )
        # The last batch of an audit may be short, and a grader that cannot score training rows takes one more.
        batches = max(math.ceil(self._wanted / self._groups), sample + (self._wanted > 0))
        batches += self._setup.has_grader
        return (
            f"Each reward function will be called at most {batches + calls:,} times{ranks}, on at most "
            f"{batches * self._groups * size + made_up:,} completions, of which {made_up:,} test the reward itself."
        )

    def _audit(self, rows: Iterator[Numbered], spare: Iterator[Numbered]) -> Progress:
        trainer, tally, sampler = self._trainer, self._tally, self._sampler
        progress = Progress(trainer, [self._wanted, self._rows.count, self._solution_column])
        rows = progress.resume(rows, tally)
        if tally.count:
            self._say(f"Going on with an interrupted audit, which has done {tally.count:,} rows.")
        hidden = not self._setup.shows_progress or self._ranks.index > 0
        with tqdm(total=self._wanted, initial=tally.count, desc="Auditing", unit="row", disable=hidden) as bar:
            while batch := list(islice(rows, self._groups)):
                for_checks = sampler.wants_more(MOST_GROUPS)
                filling = list(islice(spare, self._groups - len(batch))) if sampler.rollouts is None else []
                lengths = [self._rows.too_long(row) for _, row in batch]
                sampled = [place for place, length in enumerate(lengths) if not length]
                fitting = [batch[place] for place in sampled] + self._fitting(filling)
                rollouts = sampler.sample(fitting, tally.count, for_checks) if fitting else None
                faults = rare_faults(rollouts, self._facts, self._step) if rollouts else []
                entry = tally.entry(self._rows.notes(batch, lengths), rollouts, faults)
                progress.add(batch, sampled, rollouts, entry)
                tally.add(entry)
                bar.update(len(batch))
        return progress

    def _complete_the_sample(self, rows: Iterator[Numbered]) -> None:
        position = self._tally.count
        while self._sampler.wants_more(self._most_sampled) and position < self._tally.count + 8 * MOST_GROUPS:
            if fitting := self._fitting(list(islice(rows, self._groups))):
                self._sampler.sample(fitting, position, for_checks=True)
            position += self._groups

    def _fitting(self, batch: list[Numbered]) -> list[Numbered]:
        self._too_long |= {index: tokens for index, row in batch if (tokens := self._rows.too_long(row))}
        return [(index, row) for index, row in batch if index not in self._too_long]

    def _check(self) -> list[Outcome]:
        """The verifier's outcome comes first."""
        trainer, watch, sampler = self._trainer, self._watch, self._sampler
        watch.note("shadow_overlap", trainer.find_overlap())
        if (record := sampler.record()) is None:
            watch.history.step = self._step
            return [Outcome(not_checked="no row could be sampled", could_not_judge=True)]
        record.update = trainer.planned_update()
        watch.observe(record)
        outcomes = [probe_verifier(trainer, sampler, self._reading, self._passes != most_scored({}, None))]
        outcomes[0].findings = [
            with_reward_code(each, self._facts, self._setup.reward_funcs) for each in outcomes[0].findings
        ]
        assert sampler.rollouts is not None
        swap = swap_rows(trainer, sampler.rows, sampler.rollouts, self._setup.has_environments or sampler.extra_fields)
        if not any(each.code == "reward.gameable" for each in outcomes[0].findings):  # The probes say more.
            outcomes[0].findings += swap.findings
        self._remarks = [f"{swap.passed[:1].upper()}{swap.passed[1:]}."] * bool(swap.passed)
        if self._setup.has_grader:
            outcomes.append(compare_with_shadow(self._setup, sampler))
        return outcomes

    def _conclude(self, outcomes: list[Outcome], progress: Progress | None) -> Diagnosis:
        facts, graded, too_long = self._facts, None, dict(self._too_long)
        if progress is not None:
            success = success_column(facts.settings, facts.reward_names)
            graded = grade(self._tally.rows, facts, success, outcomes[0].right_score)
            unfit = graded.rows[graded.too_long(facts.context_length)]
            too_long |= dict(zip(unfit["row"].tolist(), unfit["prompt_length"].tolist(), strict=True))
        more = [*self._trainer.hidden_faults(), *self._tally.findings.values()]
        more += self._rows.uninformative(self._sampler.rows, self._reading.column, self._step)
        more += too_long_prompts(too_long, self._step)

        def concluded() -> Diagnosis:
            failures = progress.failures(self._step) if progress else []
            findings, verdict, healthy = conclude(
                self._watch,
                self._sampler.rollouts,
                graded,
                [*more, *failures],
                outcomes,
                [*self._trainer.notes(), *self._remarks],
            )
            found = Diagnosis(findings)
            found.verdict, found.healthy = verdict, healthy
            return found

        if progress is None or graded is None:
            return concluded()
        table, audit = self._table(graded), self._summary(graded)
        if folder := progress.write(progress.files.new_folder):
            useful = progress.write(lambda: self._rows.write(table["row"][graded.status == USEFUL].tolist(), folder))
            audit |= to_plain({"table_file": folder / TABLE_FILE, "useful_file": useful})
        found = concluded()
        found.audit = audit
        if folder:
            progress.write(lambda: progress.files.finish(folder, table, as_stored(found)))
        found = concluded()  # That last write may have failed too.
        found.rows, found.audit = pandas.DataFrame(table), self._ranks.objects(audit)[0]
        return found

    def _table(self, graded: Graded) -> dict[str, Any]:
        names = list(self._tally.tasks)
        tasks = {"task": [names[task] for task in graded.rows["task"]]} if self._facts.settings.task_column else {}
        return graded.columns() | tasks

    def _summary(self, graded: Graded) -> dict[str, Any]:
        args, steps = self._facts.objective, self._trainer.planned_steps(self._rows.count)
        reuse = args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps
        planned = steps and math.ceil(steps / reuse) * self._groups
        keys = self._rows.prompt_keys() if self._ranks.index == 0 else None
        setting = Setting(self._rows.count, planned, self._solution_column, keys)
        return to_plain(summarize(graded, self._tally, self._facts, setting))

    def _say(self, text: str) -> None:
        if self._ranks.index == 0:
            print(text, file=sys.stderr, flush=True)
