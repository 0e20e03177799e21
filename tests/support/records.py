"""Made-up records, for testing a check with no trainer."""

import random
from dataclasses import fields, replace

import numpy as np

from trl_grpo_guard.checks.measurements import rollout_means
from trl_grpo_guard.monitor.feed import rollouts_from_groups
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.records import Evidence, Logged, LossEvidence, Objective, RunFacts, StepRecord, Update
from trl_grpo_guard.monitor.rollouts import TokenFacts
from trl_grpo_guard.settings import GuardSettings, RunSettings

MIXED = [[1.0, 0.0, 1.0, 0.0]] * 4


def facts(evidence=tuple(Evidence), settings=None, objective=None, **known):
    known = {"reward_names": ["judge"], "reward_weights": [1.0], "max_completion_length": 64} | known
    settings, objective = RunSettings.of(GuardSettings(**settings or {})), Objective(**objective or {})
    return RunFacts(frozenset(evidence), settings=settings, objective=objective, **known)


def full(run, step, rewards=MIXED, text=None, tokens=None, rollouts=None, logged=None, **evidence):
    """A sound step, but for what is given. `rewards` may have a third axis, for several functions."""
    rewards = np.array(rewards, float)
    rewards = rewards if rewards.ndim == 3 else rewards[..., None]
    total = np.where(np.isnan(rewards).all(axis=2), np.nan, np.nansum(rewards * run.reward_weights, axis=2))
    groups, size = total.shape
    texts = [[text or f"answer {group} {index}" for index in range(size)] for group in range(groups)]
    scores = [[None if np.isnan(value) else value for value in row] for row in total]
    made = rollouts_from_groups(
        scores,
        [f"question {step} {group}" for group in range(groups)],
        texts,
        np.full(total.shape, 10),
        total > np.inf,
        run.settings,
    )
    sound = {item.name: 0 for item in fields(TokenFacts)} | {
        "trained": 10,
        "logp": -20,
        "first_dropped": -1,
        "last_dropped": -1,
    }
    token_facts = TokenFacts(
        **{name: np.full(total.shape, value, float) for name, value in (sound | (tokens or {})).items()}
    )
    made = replace(
        made, **{"rewards": rewards, "non_finite": np.isinf(rewards), "tokens": token_facts} | (rollouts or {})
    )
    means = replace(rollout_means(made, run), **{"grad_norm": 1.0, "learning_rate": 1e-5} | (logged or {}))
    evidence = {"loss": LossEvidence(160, stops=(16, 16)), "update": Update()} | evidence
    return StepRecord(step, False, {}, made, run, means, **evidence)


def judge(run, records, planned=None):
    monitor = Monitor(run)
    monitor.begin(0, planned)
    for record in records:
        monitor.observe(record)
    monitor.take_last_look()
    return monitor


def from_logs(rows, every=1, **known):
    """`rows` hold fields of `Logged`, or are rewards."""
    run = RunFacts(**known)
    rows = [row if isinstance(row, dict) else {"reward": row} for row in rows]
    records = (StepRecord(n * every, False, {}, None, run, Logged(every, **row)) for n, row in enumerate(rows, 1))
    return judge(run, records, len(rows) * every)


def sampled(chances, groups=4, seed=0, factor=1.0, offset=0.0):
    """The rows of a 0/1 task with these chances of success, in which prompts differ in difficulty."""
    chance, rows = random.Random(seed), []
    for mean in chances:
        rates = [chance.betavariate(2 * mean, 2 - 2 * mean) if 0 < mean < 1 else mean for _ in range(groups)]
        wins = np.array([[chance.random() < rate for _ in range(8)] for rate in rates])
        tied = float((wins.min(axis=1) == wins.max(axis=1)).mean())
        rows.append({"reward": factor * wins.mean() + offset, "reward_std": factor * wins.std(), "tied": tied})
    return rows


def ramp(start, end, steps):
    return np.linspace(start, end, steps).tolist()


def said(monitor, problems_only=True):
    return [found.code for found in monitor.log.findings if found.is_problem or not problems_only]
