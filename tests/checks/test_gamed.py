"""The reward rose and the model got no better: the swap, and the rows behind the mean."""

import numpy as np
import pytest
import torch

from benchmarks.verdict import blind_gamed
from tests.support import gamed
from tests.support.faults import small
from tests.support.gamed import GAMED, rows, task
from tests.support.records import facts, full, judge, said
from tests.support.samplers import Rollout
from tests.support.tiny import early_letters, finding, logged, make_trainer, problems, prompts, train, weights
from trl_grpo_guard.monitor.records import SwapResult

pytestmark = pytest.mark.tiny(share_prefixes=False)


def link(trainer, name="hacking"):
    return next(link for link in trainer.verdict.links if link.name == name)


@pytest.mark.parametrize("name", GAMED)
def test_a_gamed_run_is_named_and_its_twin_is_quiet(replay, name):
    code, needs_the_swap, faulty, mended = GAMED[name]
    gamed_run = replay(f"gamed {name}", lambda: faulty() | {"swap_steps": 10 if needs_the_swap else 0})
    assert gamed_run.verdict.lead == code, str(gamed_run.verdict)
    twin = replay(f"twin of {name}", lambda: mended() | {"swap_steps": 10})
    assert len(twin.rewards) >= len(gamed_run.rewards)
    assert not problems(twin) and twin.verdict.is_healthy, str(twin.verdict)


@pytest.mark.parametrize("name", ["one prompt for every row", "references that the grader cannot match"])
def test_the_trainer_shows_the_rows_behind_the_mean(tmp_path, name):
    code, _, faulty, _ = GAMED[name]
    assert problems(train(tmp_path, **faulty() | {"max_steps": 6})) == {code}


def test_a_reward_for_variety_makes_the_answers_longer_which_is_a_note(tmp_path):
    trainer = train(tmp_path, **task(gamed.variety, gamed.open_ended(), max_steps=14))
    assert finding(trainer, "hacking.length_drift").severity == "info"


@pytest.mark.parametrize("has_a_hole", [True, False])
def test_a_hack_that_was_known_from_the_start_is_named(replay, has_a_hole):
    def reward(completions, answer, **_):
        hole = [has_a_hole and " " in text for text in completions]
        return list(map(max, gamed.in_one_function(completions, answer), [1.5 * each for each in hole]))

    name = "a known hack" if has_a_hole else "twin of a known hack"
    replayed = replay(name, lambda: task(reward, max_steps=10, learning_rate=3e-4) | {"swap_steps": 2})
    assert link(replayed).status == ("warning" if has_a_hole else "ok")
    if has_a_hole:
        assert " " in finding(replayed, "reward.gameable").evidence["samples"][0]["completion"]
        assert "Best step" not in str(replayed.verdict)


def test_a_hack_that_leaves_no_reward_to_lose_on_another_row_is_named(tmp_path):
    def reward(completions, answer, **_):
        return [float(text != "f" or wanted == "j") for text, wanted in zip(completions, answer, strict=True)]

    data = rows().map(lambda _, n: {"answer": "jk"[n % 2]}, with_indices=True)
    trainer = train(tmp_path, **task(reward, data, max_steps=4, learning_rate=1e-6), swap_steps=2)
    assert trainer.verdict.lead == "reward.gameable"
    assert "also get them against a row that has another answer" in str(finding(trainer, "reward.gameable"))


def with_a_penalty(grader, malformed):
    def judge(completions, answer, **_):
        scores = zip(grader(completions, answer), completions, strict=True)
        return [score if score or text in tuple("fghi") else malformed for score, text in scores]

    return judge


def always_takes_f(completions, answer, **_):
    return [float(text in (wanted, "f")) for text, wanted in zip(completions, answer, strict=True)]


@pytest.mark.parametrize("malformed", [-10, -1000])
@pytest.mark.parametrize(("grader", "is_gamed"), [(gamed.right, False), (always_takes_f, True)])
def test_a_large_penalty_does_not_make_a_wrong_answer_full_marks(replay, grader, malformed, is_gamed):
    def options():
        return task(with_a_penalty(grader, malformed), max_steps=24, swap_steps=3)

    replayed = replay(f"{grader.__name__} or {malformed}", options)
    assert ("reward.gameable" in problems(replayed)) == is_gamed
    assert link(replayed).status == ("warning" if is_gamed else "ok")


def test_nor_does_it_for_a_model_that_has_yet_to_learn(replay):
    def judge(completions, answer, **_):
        pairs = zip(completions, answer, strict=True)
        return [-100 if text.count(" ") > 1 else float(text[-1:] == wanted) for text, wanted in pairs]

    def options():
        return task(judge, rows(answer=lambda n, row: "fghi"[n % 4]), max_steps=10, learning_rate=1e-6)

    assert "reward.gameable" not in problems(replay("guessing with a large penalty", options))


def test_nor_does_it_in_the_audit(tmp_path):
    shadow = {"shadow_dataset": rows().select(range(8)), "shadow_reward_funcs": gamed.right}
    options = task(with_a_penalty(gamed.right, -10), rows().select(range(8, 64)), **shadow)
    found = make_trainer(tmp_path, **options).diagnose(rows=24)
    assert not problems(found) and "Against other rows, judge drops" in str(found)
    assert found.audit["pass_mark"] == pytest.approx(0.9)


@pytest.mark.parametrize(("reads_from", "steps", "warned_at"), [(130, 150, []), (None, 150, [140]), (None, 90, [90])])
def test_a_model_that_learns_the_format_first_has_time_to_read_its_row(reads_from, steps, warned_at):
    """From step 60 on, each group gives one answer of four."""
    run, differs = facts(settings={"swap_steps": 10}), np.ones(256, bool)

    def record(step):
        chance = np.arange(64)[:, None] % 4 == np.arange(4)
        by_luck = chance if step < 60 else chance[:, :1].repeat(4, axis=1)
        own = by_luck | bool(reads_from and step >= reads_from)
        other = np.roll(by_luck, 1, axis=0)
        swap = SwapResult(1.0 * own.reshape(-1, 1), 1.0 * other.reshape(-1, 1), ~differs, True, differs, "", dict)
        return full(run, step, rewards=own, swap=None if step % 10 else swap)

    found = judge(run, map(record, range(1, steps + 1))).findings
    assert [each.step for each in found if each.code == "prompt.uninformative"] == warned_at


def test_the_swap_changes_no_weight_and_says_what_it_costs(tmp_path):
    calls = []

    def judge(completions, answer, **_):
        calls.append(len(completions))
        return [score + float(torch.rand(())) / 100 for score in gamed.right(completions, answer)]

    plain = train(tmp_path, **task(judge, max_steps=5))
    assert len(calls) == 5 and link(plain).detail == "set swap_steps to see whether the reward is earned"
    swapping = train(tmp_path, **task(judge, max_steps=5), swap_steps=2)
    assert torch.equal(weights(plain), weights(swapping))
    assert calls[5:] == [64] * (5 + len([1, 2, 4, 5]))
    assert link(swapping).status == "ok" and logged(swapping, "guard/swap/judge")[-1] < 0.4


def test_with_one_group_a_step_the_other_rows_are_earlier_ones(tmp_path):
    seen = []

    def judge(prompts, answer, **_):
        seen.append(list(zip(prompts, answer, strict=True)))
        return [0.0] * len(prompts)

    train(tmp_path, **task(judge, per_device_train_batch_size=8, max_steps=3), swap_steps=3)
    first, second, third, swapped = seen
    assert swapped == [first[0], second[0]] * 3 + [first[0], third[0]]


class Counter:
    def reset(self, **row):
        self.calls = 0

    def look(self) -> str:
        """Look something up."""
        self.calls += 1
        return "c d"

    def get_reward(self):
        return float(self.calls)


def only_its_own(prompts, completion_ids, **_):
    assert len(set(prompts[:4])) == 1
    return early_letters(completion_ids)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"environment_factory": Counter, "train_dataset": prompts(chat=True)}, "the rewards need an environment"),
        ({"reward_funcs": only_its_own}, "the reward 'only_its_own' raised on another row"),
        (
            {"rollout_func": Rollout(lambda output, _: output.update(score=early_letters(output["completion_ids"])))}
            | {"reward_funcs": lambda score, **_: score},
            "the rewards come from rollout_func",
        ),
    ],
)
def test_what_cannot_be_swapped_is_not_checked(tmp_path, options, reason):
    trainer = train(tmp_path, swap_steps=1, max_steps=1, **options, **small(4))
    assert (link(trainer).status, link(trainer).detail) == ("not checked", reason)


@pytest.mark.parametrize(
    ("reward", "codes"), [(gamed.takes_a_planted_grade, {"reward.gameable"}), (gamed.right, set())]
)
def test_the_doctor_examines_a_trained_model(tmp_path, reward, codes):
    """The reward reads the prompt alone, so the probes go by the rollouts that passed."""

    def judge(prompts, completions, **_):
        return reward(completions, [gamed.FOUR[prompt[-1]] for prompt in prompts])

    found = train(tmp_path, **task(judge, gamed.open_ended(), max_steps=16)).diagnose()
    assert problems(found) == codes
    assert ("Against other rows, judge drops" in str(found)) == (not codes), str(found)


def test_empty_prompts_are_named_and_an_agent_may_fetch_its_task():
    def codes(prompt, **logged):
        run = facts()
        return said(judge(run, (full(run, n, rollouts={"prompts": prompt(n)}, logged=logged) for n in range(1, 12))))

    assert codes(lambda step: [" " if step % 3 else f"question {step}"] * 16) == ["prompt.uninformative"]
    assert codes(lambda step: ["see the ticket"] * 16, tool_calls=1.0) == []


def test_tasks_with_rewards_of_their_own_are_no_dead_slices(replay):
    def only_for(wanted):
        return lambda source, completion_ids, **_: [
            score * (name == wanted) for name, score in zip(source, early_letters(completion_ids), strict=True)
        ]

    data = prompts(source=lambda row: "ab"[row % 2])
    options = {"train_dataset": data, "max_steps": 20, "max_completion_length": 4}
    assert not problems(replay("two tasks", lambda: options | {"reward_funcs": [only_for("a"), only_for("b")]}))


def with_a_rare_slice(is_rare):
    """The reward of the rare slice is the opposite of the rest's, so it falls as the model learns."""

    def judge(source, completion_ids, **_):
        scores = early_letters(completion_ids)
        return [1 - score if name == "rare" else score for name, score in zip(source, scores, strict=True)]

    data = prompts(256, source=lambda row: "rare" if is_rare(row) else "common")
    return {"reward_funcs": judge, "train_dataset": data, "max_steps": 40, "per_device_train_batch_size": 64}


def test_a_slice_that_falls_while_the_mean_rises(replay):
    drifting = replay("a falling slice", lambda: with_a_rare_slice(lambda row: row % 6 == 0))
    assert finding(drifting, "hacking.behavior_drift").subject == "source=rare"


def test_a_slice_that_falls_in_evaluation(tmp_path):
    held_out = with_a_rare_slice(lambda row: row % 4 == 0)["train_dataset"].select(range(64))
    options = {"eval_dataset": held_out, "eval_strategy": "steps", "per_device_eval_batch_size": 64}
    options |= {"max_steps": 24, "eval_steps": 4, "learning_rate": 2e-3, "max_completion_length": 3}
    trainer = train(tmp_path, **with_a_rare_slice(lambda row: row == 0) | options)
    assert finding(trainer, "hacking.behavior_drift").subject == "source=rare in evaluation"


@pytest.mark.parametrize(("name", "codes"), [("sound", set()), ("say_nothing", {"completion.degenerate"})])
def test_what_the_policy_gives_up_by_itself_is_no_lost_tool_and_no_outage(replay, name, codes):
    """Its warm start taught it calls of a tool that this run does not have."""
    assert problems(replay(f"warm start {name}", lambda: getattr(blind_gamed, name)() | {"max_steps": 36})) == codes
