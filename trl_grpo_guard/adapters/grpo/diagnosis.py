"""`diagnose()`: the checks on a sample of groups, the probes of the verifier and the audit of the rows. No update."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pandas
from tqdm.auto import tqdm

from ...audit.doctor.judgement import Outcome
from ...audit.doctor.rows import USEFUL, Graded, RowTally, grade
from ...audit.doctor.summary import Setting, summarize
from ...audit.doctor.verifier import PASSES
from ...core.errors import InputError
from ...core.storage import to_plain
from ...engine import examination
from ...reporting.audit_files import TABLE_FILE
from ...reporting.audit_view import Diagnosis, as_stored
from ...routing.groups import success_column
from ..randomness import own_randomness
from ..ranks import Ranks
from .doctor import setup, verifying
from .doctor.dataset import Numbered, TrainingRows, rows_wanted
from .doctor.progress import WITNESSES, Progress
from .doctor.sampling import Sampler
from .doctor.scorer import TRLScorer
from .extensions import Extensions
from .isolation import in_mode, off_the_record, swapped
from .observer import Observer
from .session import build_monitor
from .sharding import ready_to_run
from .snapshots import standing_notes
from .tapped import TappedTrainer


class Examination:
    """It has a monitor and an observer of its own, so the run's findings, checks and ledger stay as they are."""

    def __init__(
        self, trainer: TappedTrainer, extensions: Extensions, has_updated: bool, rows: object, solution_column: Any
    ) -> None:
        self._wanted, self._solution_column = rows_wanted(rows), solution_column
        if self._wanted is None and not extensions.has_dataset:
            raise InputError("rows='all' needs a train_dataset. An environment has no last task, so give a number.")
        self._trainer, self._ranks, self._groups = trainer, Ranks(trainer.accelerator), trainer._groups_per_generation
        self._extensions = extensions = replace(extensions, checks=setup.copies_of(extensions.checks, trainer))
        self._facts = facts = extensions.describe_run(trainer, trainer._settings)
        with own_randomness(self._ranks.device):
            self._rows = TrainingRows(trainer, extensions.has_dataset, facts.context_length, solution_column)
        if self._rows.count is not None:
            self._wanted = self._rows.count if self._wanted is None else min(self._wanted, self._rows.count)
        self._monitor = build_monitor(trainer, facts, extensions)
        self.observer = Observer(trainer, facts, extensions, self._monitor, has_updated, routes=False)
        self._sampler = Sampler(trainer, self.observer, extensions, self._monitor)
        self._tally, self._step = RowTally(facts), trainer.state.global_step + 1
        self._too_long: dict[int, int] = {}  # tokens, by row

    def run(self) -> Diagnosis:
        trainer, ranks = self._trainer, self._ranks
        # Scoring moves the adaptive entropy bonus, and reads a count that only the training loop sets.
        loop_state = {name: getattr(trainer, name) for name in ("entropy_coef", "_last_world_entropy")}
        loop_state |= {"_entropy_window_stats": None, "current_gradient_accumulation_steps": 1}
        self._monitor.begin(trainer.state.global_step, None)
        self._say(self._cost())
        with (
            own_randomness(ranks.device, trainer.args.seed + ranks.index),
            ready_to_run(trainer),
            off_the_record(trainer, self._groups * trainer.num_generations, {}),
            swapped(trainer, **loop_state),
            swapped(trainer.state, max_steps=trainer.state.max_steps or _planned_steps(trainer, self._rows.count) or 0),
            in_mode(trainer.model, training=True),
        ):
            order = self._rows.one_pass()
            spare = chain(order, self._rows.over_and_over())
            progress = None if self._wanted == 0 else self._audit(islice(order, self._wanted), spare)
            self._complete_the_sample(spare)
            return self._conclude(self._check(), progress)

    @property
    def _most_sampled(self) -> int:
        """An audit samples no more than it was asked to, once that is enough to judge by."""
        return examination.MOST_GROUPS if self._wanted == 0 else 0

    def _cost(self) -> str:
        size, scorer = self._trainer.num_generations, TRLScorer(self._trainer)
        sample = math.ceil(max(self._most_sampled, examination.fewest_groups(size)) / self._groups)
        passes = [*PASSES, *[(min(WITNESSES, self._groups), size)] * (2 * (self._wanted != 0))]
        calls, made_up = map(sum, zip(*(scorer.cost(*each) for each in passes), strict=True))
        ranks = f" on each of {self._ranks.count} ranks" * (self._ranks.count > 1)
        if self._wanted is None:
            return (
                f"Each reward function will be called once{ranks} for every {self._groups} rows of the stream, and at "
                f"most {calls:,} times more on {made_up:,} completions that test it."
            )
        # The last batch of an audit may be short, and a grader that cannot score training rows takes one more.
        batches = max(math.ceil(self._wanted / self._groups), sample + (self._wanted > 0))
        batches += bool(self._extensions.shadow_reward_funcs)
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
        hidden = trainer.args.disable_tqdm or not trainer.accelerator.is_main_process
        with tqdm(total=self._wanted, initial=tally.count, desc="Auditing", unit="row", disable=hidden) as bar:
            while batch := list(islice(rows, self._groups)):
                for_checks = sampler.wants_more(examination.MOST_GROUPS)
                filling = list(islice(spare, self._groups - len(batch))) if sampler.rollouts is None else []
                lengths = [self._rows.too_long(row) for _, row in batch]
                sampled = [place for place, length in enumerate(lengths) if not length]
                fitting = [batch[place] for place in sampled] + self._fitting(filling)
                rollouts = sampler.sample(fitting, tally.count, for_checks) if fitting else None
                faults = examination.rare_faults(rollouts, self._facts, self._step) if rollouts else []
                entry = tally.entry(self._rows.notes(batch, lengths), rollouts, faults)
                progress.add(batch, sampled, rollouts, entry)
                tally.add(entry)
                bar.update(len(batch))
        return progress

    def _complete_the_sample(self, rows: Iterator[Numbered]) -> None:
        position = self._tally.count
        while (
            self._sampler.wants_more(self._most_sampled) and position < self._tally.count + 8 * examination.MOST_GROUPS
        ):
            if fitting := self._fitting(list(islice(rows, self._groups))):
                self._sampler.sample(fitting, position, for_checks=True)
            position += self._groups

    def _fitting(self, batch: list[Numbered]) -> list[Numbered]:
        self._too_long |= {index: tokens for index, row in batch if (tokens := self._rows.too_long(row))}
        return [(index, row) for index, row in batch if index not in self._too_long]

    def _check(self) -> list[Outcome]:
        """The verifier's outcome comes first."""
        trainer, monitor, sampler = self._trainer, self._monitor, self._sampler
        monitor.note("shadow_overlap", self.observer.shadow.find_overlap(self._step))
        if (record := sampler.record()) is None:
            monitor.step = self._step
            return [Outcome(not_checked="no row could be sampled", could_not_judge=True)]
        record.update = setup.planned_update(trainer)
        monitor.observe(record)
        outcomes = [verifying.probe_verifier(trainer, self._facts, sampler, self._solution_column, self._step)]
        if self._extensions.shadow_reward_funcs:
            outcomes.append(verifying.compare_with_shadow(trainer, sampler, self._extensions, self._step))
        return outcomes

    def _conclude(self, outcomes: list[Outcome], progress: Progress | None) -> Diagnosis:
        facts, graded, too_long = self._facts, None, dict(self._too_long)
        if progress is not None:
            success = success_column(facts.settings, facts.reward_names)
            graded = grade(self._tally.rows, facts, success, outcomes[0].right_score)
            unfit = graded.rows[graded.too_long(facts.context_length)]
            too_long |= dict(zip(unfit["row"].tolist(), unfit["prompt_length"].tolist(), strict=True))
        more = [*setup.hidden_faults(self._trainer, self._step), *self._tally.findings.values()]
        more += examination.too_long(too_long, self._step)

        def concluded() -> Diagnosis:
            failures = progress.failures(self._step) if progress else []
            findings, verdict, healthy = examination.conclude(
                self._monitor, self._sampler.rollouts, graded, [*more, *failures], outcomes, standing_notes(facts)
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
        args, steps = self._facts.objective, _planned_steps(self._trainer, self._rows.count)
        reuse = args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps
        planned = steps and math.ceil(steps / reuse) * self._groups
        keys = self._rows.prompt_keys() if self._trainer.accelerator.is_main_process else None
        setting = Setting(self._rows.count, planned, self._solution_column, keys)
        return to_plain(summarize(graded, self._tally, self._facts, setting))

    def _say(self, text: str) -> None:
        if self._trainer.accelerator.is_main_process:
            print(text, file=sys.stderr, flush=True)


def _planned_steps(trainer: TappedTrainer, rows: int | None) -> int | None:
    args: Any = trainer.args
    if args.max_steps > 0 or rows is None:
        return args.max_steps if args.max_steps > 0 else None
    micro_batches = rows // trainer._groups_per_generation * args.steps_per_generation * args.num_iterations
    return math.ceil(args.num_train_epochs * math.ceil(micro_batches / args.gradient_accumulation_steps))
