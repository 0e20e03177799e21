"""Does any rollout succeed?"""

from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import is_correct
from .base import NotChecked, Outcome, Passed, check

_FEWEST_ROLLOUTS, _AFTER_A_SUCCESS = 64, 256


def measure(history: History, record: StepRecord) -> None:
    if (rollouts := record.rollouts) is not None and record.run.settings.success_is_defined:
        scores = rollouts.score[rollouts.kinds != "stage"]
        if (scores := scores[np.isfinite(scores)]).size:
            history.add("success", float(is_correct(scores, record.run.settings).mean()), scores.size)


@check("path", Evidence.ROLLOUTS, looks_back=True)
def path(history: History) -> Iterator[Outcome]:
    settings, successes, rollouts = history.facts.settings, history["success"], history.latest.rollouts
    if not settings.success_is_defined:
        yield NotChecked("set success_threshold to say which reward is a success")
        return
    failures, has_succeeded = successes.streak(lambda share: share == 0), successes.highest > 0
    has_waited = history.step - failures.since + 1 >= settings.path_steps or history.final
    if has_succeeded and not (has_waited and failures.weight >= _AFTER_A_SUCCESS):
        latest = successes.recent(steps=failures.steps + 10)
        yield Passed(f"{latest.total:,.0f} of the latest {latest.weight:,.0f} rollouts succeeded")
    elif not failures.weight:
        return
    elif has_waited or (failures.weight >= _FEWEST_ROLLOUTS and (history.step == 1 or history["tied"].lowest == 1)):
        yield Finding(
            "path.none",
            "warning",
            history.step,
            f"No rollout {'succeeds any more' if has_succeeded else 'has succeeded'}, so training can only favour the "
            "least bad failure.",
            {
                "summary": f"0 of {failures.weight:,.0f} reached success_threshold={settings.success_threshold:g}; "
                f"the best reward so far is {history.ranges['score'][1]:.3g}.",
                "samples": [rollouts.sample(0)] if rollouts else [],
            },
            "try the verifier on a known good completion, and check tools and length limits. Then warm-start the "
            "model, or use group_routing with stages or hints.",
        )
    else:
        yield NotChecked(f"none of {failures.weight:,.0f} rollouts succeeded, which is too few to tell")
