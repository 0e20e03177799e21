"""`Watch`, in a loop of one's own."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.tiny import early_letters, load_model, make_tokenizer, problems, prompts
from trl_grpo_guard import Watch, read_run
from trl_grpo_guard.settings import GuardSettings

DOCS = Path(__file__).parents[2] / "docs"


def documented_loop(tmp_path, *changes):
    (source,) = [
        block
        for block in re.findall(r"```python\n(.*?)```", (DOCS / "other-trainers.md").read_text(), re.S)
        if "def train(" in block
    ]
    for old, new in changes:
        assert source.count(old) == 1
        source = source.replace(old, new)
    names = {}
    exec(source, names)
    torch.manual_seed(0)
    tokenizer = make_tokenizer()

    def reward(text):
        return early_letters([tokenizer(text)["input_ids"] or [0]])[0]

    model, texts = load_model(num_hidden_layers=1), list(prompts()["prompt"])
    return names["train"](model, tokenizer, texts, reward, tmp_path, steps=25, rate=3e-3, new_tokens=8)


def test_the_documented_loop_learns_and_is_healthy(tmp_path):
    watch = documented_loop(tmp_path)
    assert not problems(watch) and watch.verdict.headline.startswith("Healthy")
    assert {link.name: link.status for link in watch.verdict.links}["sampler"] == "ok"
    assert read_run(tmp_path).verdict == watch.verdict


def test_a_planted_shift_and_a_planted_collapse_are_both_named(tmp_path):
    shift = ("sampler_logps=sampler_logps", "sampler_logps=sampler_logps.roll(1, dims=1)")
    ascent = ("loss.backward()", "(loss if step < 20 else -loss).backward()")
    watch = documented_loop(
        tmp_path, shift, ascent, ("lr=rate", "lr=rate, betas=(0.5, 0.9)"), ("range(steps)", "range(80)")
    )
    assert {"ratio.token_shift", "progress.collapse"} <= problems(watch)
    assert watch.findings[-1].code == "guard.stopped"


def test_groups_may_differ_in_size():
    seen = []
    watch = Watch(checks=seen.append, success_threshold=0.9)
    texts = [["a", "b", "b"], ["c", "d"], ["e"]]
    decision = watch.step([[1, 0, 0], [None, 1], [1]], completions=texts, truncated=[[1, 0, 0], [0, 1], [1]])
    (record,) = seen
    assert (decision.findings, decision.stop) == ((), None)
    np.testing.assert_equal(record.rollouts.total, [[1, 0, 0], [np.nan, 1, np.nan], [1, np.nan, np.nan]])
    assert record.rollouts.sample(1, 1)["completion"] == "d"
    expected = {
        "completions/truncated": 0.5,
        "completions/duplicates": 1 / 6,
        "success/fresh": 0.6,
        "reward/fresh": 0.6,
    }
    assert {key: record.metrics[key] for key in expected} == pytest.approx(expected)


def test_the_places_that_fill_up_a_small_group_are_not_unscored_or_empty():
    watch = Watch()
    for _ in range(20):
        watch.step([[1, 0] * 8, *[[1, 0]] * 3], completions=[list("abcdefghijklmnop"), *[["x", "y"]] * 3])
    watch.finish()
    assert watch.findings == []


def test_logs_alone_will_do_and_the_decision_says_to_stop():
    watch = Watch(stop_on="error")
    decisions = [watch.step(logs={"reward": torch.tensor(0.9 * (step < 30)), "reward_std": 0.1}) for step in range(40)]
    stop = next(decision for decision in decisions if decision.stop)
    assert [found.code for found in stop.findings] == ["progress.collapse", "guard.stopped"] and stop.stop.step == 37


@pytest.mark.parametrize(("error", "status"), [("offset", "warning"), ("rounding", "not checked"), ("none", "ok")])
def test_a_small_gap_is_a_fault_only_when_it_is_one_sided(error, status):
    logps = -torch.rand(16, 32, generator=torch.Generator().manual_seed(0))
    errors = {
        "offset": 0.05,
        "rounding": 0.05 * torch.randn(16, 32, generator=torch.Generator().manual_seed(1)),
        "none": 0,
    }
    watch = Watch()
    watch.step(trainer_logps=logps, sampler_logps=logps + errors[error])
    assert {link.name: link.status for link in watch.verdict.links}["sampler"] == status


@pytest.mark.parametrize(
    ("prompt", "text"), [(7, "7"), (torch.tensor([1, 2]), "[1, 2]"), ({"id": 3}, "{'id': 3}"), (None, "")]
)
def test_a_prompt_may_be_named_in_any_way(tmp_path, prompt, text):
    watch = Watch(tmp_path)
    watch.step([[1, 0]], prompts=[prompt], completions=[["a", "b"]])
    assert watch.finish().lead == "" and read_run(tmp_path).rollouts["prompt"].tolist() == [text] * 2


def test_a_reward_that_is_not_finite_is_named():
    assert [found.code for found in Watch().step([[1, math.nan, 0]]).findings] == ["reward.non_finite"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rewards": [1.0, 0.0]}, "rewards needs a list for each group"),
        ({"rewards": []}, "at least one group"),
        ({"rewards": [["high", "low"]]}, "rewards must hold one number"),
        ({"rewards": [[1, 0]], "lengths": [[3]]}, r"lengths has groups of \[1\]"),
        ({"rewards": [[1, 0]], "completions": ["a", "b"]}, "completions needs a list for each group"),
        ({"rewards": [[1, 0]], "completions": [[[1, 2], [3]]]}, "completions must be text"),
        ({"rewards": [[1, 0]], "completions": [["a", None]]}, "completions must be text"),
        ({"rewards": [[1, 0]], "prompts": ["a", "a"]}, "prompts needs one entry for each"),
        ({"completions": [["a"]]}, "give rewards too"),
        ({"trainer_logps": torch.zeros(2, 3)}, "give both"),
        ({"trainer_logps": torch.zeros(2, 3), "sampler_logps": torch.zeros(2, 4)}, "share one"),
    ],
)
def test_bad_input_is_refused_and_counts_as_no_step(given, message):
    watch = Watch()
    with pytest.raises(ValueError, match=message):
        watch.step(**given)
    assert watch.finish().headline == "no step was run, so nothing was checked."


def test_a_stored_recipe_may_stop_on_the_finding_of_a_selection_that_is_gone():
    settings = GuardSettings(prompt_selection="predicted", stop_on=["routing.unpredictable", "error"])
    settings.validate()
    assert (settings.prompt_selection, settings.stop_on) == ("ledger", ["error"])
