import asyncio
import inspect
import math
import threading
import time
from functools import partial

import pytest
import torch

from tests.support.tiny import early_letters, finding, logged, make_trainer, problems, train, weights
from trl_grpo_guard import read_run, rewards
from trl_grpo_guard.rewards import cap_reward, clamp_reward, resilient

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
TWO = {"completions": ["a", "b"]}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(rewards, "_FIRST_PAUSE", 0)


@pytest.fixture(params=["sync", "async"])
def styled(request):
    def style(function):
        async def judge(**kwargs):
            return function(**kwargs)

        return function if request.param == "sync" else judge

    return style


def scripted(*answers):
    def judge(**kwargs):
        answer = answers[len(judge.calls)]
        judge.calls.append(kwargs)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    judge.calls = []
    return judge


def result(function, **kwargs):
    rewards = function(**TWO | kwargs)
    return asyncio.run(rewards) if inspect.iscoroutine(rewards) else rewards


def judge(completion_ids, **kwargs):
    """Fails on the first rollout of each group."""
    return [score if row % 4 else math.nan for row, score in enumerate(early_letters(completion_ids))]


def length(completion_ids, **kwargs):
    return [len(ids) / 8 + (row % 4) ** 2 for row, ids in enumerate(completion_ids)]


def never(completions, **kwargs):
    return [False] * len(completions)


@pytest.mark.parametrize(
    "answers, expected, failed",
    [
        ([[1, None]], [1, None], 0),
        ([OSError("down"), [1, 2]], [1, 2], 0),
        ([[1, math.nan], [5, math.inf], [5, 2]], [1, 2], 0),
        ([[1], None, ["1", "2"]], [None, None], 1),
        ([[1, math.nan]] * 3, [1, None], 0.5),
        ([torch.tensor([1.0, 2.0])], [1, 2], 0),
    ],
)
def test_it_asks_again_for_what_failed(styled, answers, expected, failed):
    function, metrics = scripted(*answers), {}
    assert result(resilient(styled(function)), log_metric=metrics.__setitem__) == expected
    assert len(function.calls) == len(answers)
    assert metrics == {"rewards/judge/failed": failed}


def test_a_late_call_is_left_behind(caplog):
    released = threading.Event()

    def waits(**kwargs):
        released.wait()

    async def waits_async(**kwargs):
        await asyncio.Event().wait()

    for function in (waits, waits_async):
        assert result(resilient(function, timeout=0.01, retries=1)) == [None, None]
    released.set()
    assert caplog.text.count("no answer in time") == 2


def test_an_error_with_no_message_is_not_called_late(caplog):
    result(resilient(scripted(ConnectionError()), retries=0))
    assert "ConnectionError" in caplog.text and "in time" not in caplog.text


def test_with_no_timeout_it_stays_in_the_thread_and_an_interrupt_is_never_retried():
    assert result(resilient(lambda **_: [threading.get_ident()] * 2, timeout=None))[0] == threading.get_ident()
    for timeout in (None, 60):
        with pytest.raises(KeyboardInterrupt):
            result(resilient(scripted(KeyboardInterrupt()), timeout=timeout))


@pytest.mark.parametrize(
    "bad",
    [
        *({"reward_func": value} for value in ("a/model", torch.nn.Linear(1, 1), dict)),
        *({"timeout": value} for value in (0, -1, math.nan, math.inf, True, "5")),
        *({"retries": value} for value in (-1, 1.5, True, None)),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(ValueError, match=r"wraps a reward function|timeout must|retries must"):
        resilient(**{"reward_func": judge} | bad)


def test_it_keeps_the_name_and_the_columns():
    wrapped = resilient(partial(judge, unused=1))
    assert wrapped.__name__ == "judge" and "completion_ids" in inspect.signature(wrapped).parameters


WRAPPED = {
    "alone": resilient,
    "clamped": lambda function: clamp_reward(resilient(function)),
    "capped": lambda function: cap_reward(resilient(function), never),
    "around a cap": lambda function: resilient(cap_reward(function, never)),
    "twice": lambda function: resilient(resilient(function)),
    "as the rule": lambda function: cap_reward(early_letters, resilient(function), cap=1),
}


@pytest.mark.parametrize("wrap", WRAPPED)
def test_what_still_fails_is_left_out_though_another_reward_scored_it(tmp_path, styled, wrap):
    trainer = train(tmp_path, reward_funcs=[WRAPPED[wrap](styled(judge)), length], max_steps=1)
    rollouts = read_run(tmp_path / "run").rollouts
    assert (rollouts.advantage[::4] == 0).all() and rollouts.reward[::4].isna().all()
    assert rollouts.reward.notna().sum() == 12 and (rollouts.advantage != 0).sum() == 12
    assert logged(trainer, "rewards/judge/failed") == [0.25]
    assert not {code for code in problems(trainer) if code.startswith("reward.")}


def test_a_nan_from_a_rule_is_still_reported_beside_a_resilient_judge(tmp_path):
    trainer = train(tmp_path, reward_funcs=[cap_reward(resilient(early_letters), judge), length], max_steps=1)
    assert "rewards.resilient" in finding(trainer, "reward.non_finite").fix


def test_a_judge_with_no_weight_takes_no_rollout_with_it(tmp_path):
    options = {"reward_weights": [0.0, 1.0], "max_steps": 1}
    stock = train(tmp_path, stock=True, reward_funcs=[early_letters, length], **options)
    assert torch.equal(weights(stock), weights(train(tmp_path, reward_funcs=[resilient(judge), length], **options)))


@pytest.mark.parametrize("options", [{}, {"group_routing": True, "success_reward": "down"}], ids=str)
def test_a_judge_that_is_down_teaches_nothing_and_is_not_told_to_be_resilient(tmp_path, options):
    def down(**kwargs):
        raise ConnectionError

    trainer = make_trainer(tmp_path, reward_funcs=[resilient(down), length], **options)
    before = weights(trainer)
    trainer.train()
    assert torch.equal(before, weights(trainer))
    assert logged(trainer, "rewards/down/failed") == [1, 1, 1]
    assert "reward.unscored" in problems(trainer)
    assert not [found for found in trainer.findings if "resilient" in found.fix or "None" in found.fix]


@pytest.mark.parametrize("missing, code", [(math.nan, "reward.non_finite"), (None, "reward.partial_none")])
def test_the_advice_for_a_bare_judge_leads_to_resilient(tmp_path, missing, code):
    def bare(**kwargs):
        return [missing if math.isnan(score) else score for score in judge(**kwargs)]

    fix = finding(train(tmp_path, reward_funcs=[bare, length], max_steps=1), code).fix
    assert "rewards.resilient" in fix and "None" not in fix


def test_a_reward_that_takes_most_of_the_step_gets_one_note(tmp_path, monkeypatch, styled):
    clock, waited = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(waited))

    def judge(**kwargs):
        waited.append(1000)
        return early_letters(**kwargs)

    trainer = train(tmp_path, reward_funcs=[length, styled(judge)], max_steps=6)
    notes = [found for found in trainer.findings if found.code == "reward.slow"]
    assert [(note.subject, note.severity, note.step) for note in notes] == [("judge", "info", 5)]
