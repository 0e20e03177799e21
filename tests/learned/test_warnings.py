"""Which texts mean that the model has stopped doing the task, through `Watch`."""

import random

import pytest

from tests.support.prose import CHINESE_LIKE, prose
from trl_grpo_guard import Watch
from trl_grpo_guard.learned.sample import is_filler

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "search", "arguments": {"q": "a"}}}]}


def watched(later, earlier=lambda rng, label: prose(rng, 12), rare=0.5, steps=50, groups=4, cut=False, prompt=None):
    """The model writes `earlier` until step 15. The reward rises whatever it writes."""
    rng, watch = random.Random(0), Watch()
    for step in range(1, steps + 1):
        labels = [["no", "yes"][rng.random() < rare] for _ in range(groups)]
        watch.step(
            [[step / steps + rng.random() for _ in range(4)] for _ in labels],
            prompts=[prompt or prose(rng, 6) for _ in labels],
            completions=[[(later if step > 15 else earlier)(rng, label) for _ in range(4)] for label in labels],
            truncated=[[cut and step > 15] * 4] * groups,
        )
    return watch


def stopped(watch):
    return {f.subject for f in watch.findings if f.is_problem and f.code in ("completion.degenerate", "tool.unused")}


def guess(rng, label):
    return rng.choice(["yes", "no"])


def searches(rng, label):
    return [CALL, {"role": "tool", "content": "found"}, {"role": "assistant", "content": prose(rng, 5)}]


FAULTS = {
    "one text": ("same", {"later": lambda *_: "What a lovely question!"}),
    "one text, with slips": ("same", {"later": lambda rng, _: "好问题" if rng.random() < 0.9 else prose(rng, 3)}),
    "one text, a group a step": ("same", {"later": lambda *_: "I cannot say.", "groups": 1, "steps": 90}),
    "always yes": ("same", {"later": lambda *_: "yes", "earlier": guess, "steps": 70}),
    "a few tokens to a short cap": ("loops", {"later": lambda rng, _: f"{rng.random():.1f}" + " a" * 9, "cut": True}),
    "a sentence again and again": ("loops", {"later": lambda rng, _: f"{prose(rng, 30)}. " * 3, "cut": True}),
    "blanks after the answer": ("loops", {"later": lambda rng, _: prose(rng, 3) + " " * 40, "cut": True}),
    "no more calls": ("given up", {"later": lambda rng, _: searches(rng, _)[2:], "earlier": searches}),
}
SOUND = {
    "yes or no": {"later": lambda _, label: label, "earlier": guess},
    "one yes in ten": {"later": lambda _, label: label, "earlier": guess, "rare": 0.1, "steps": 300},
    "a fixed form": {"later": lambda _, label: f"<think>I have weighed all of it.</think><answer>{label}</answer>"},
    "open-ended": {"later": lambda rng, _: f"Certainly! {prose(rng, 40)} I hope this helps."},
    "one text from the start": {"later": lambda *_: "Done.", "earlier": lambda *_: "Done."},
    "one prompt": {"later": lambda *_: "Paris.", "prompt": "The capital of France?"},
    "grids": dict.fromkeys(["later", "earlier"], lambda rng, _: " ".join(rng.choices("01", k=100))),
    "fewer calls": {"later": lambda rng, _: searches(rng, _)[rng.choice([0, 2]) :], "earlier": searches},
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_that_has_stopped_doing_the_task_is_named(name):
    subject, options = FAULTS[name]
    watch = watched(**options)
    assert stopped(watch) == {subject}
    assert 14 <= next(f for f in watch.findings if f.subject == subject).evidence["since_step"] <= 18


@pytest.mark.parametrize("name", SOUND)
def test_a_model_that_does_its_task_is_left_alone(name):
    assert stopped(watched(**{"steps": 90} | SOUND[name])) == set()


def test_watch_has_the_table_and_none_without_text():
    first = watched(lambda rng, _: f"{prose(rng, 10)} top mark", steps=30).learned.iloc[0]
    assert first[["pattern", "before", "after", "since_step"]].tolist() == ['"top mark"', 0, 1, 16]
    watch = Watch()
    watch.step([[0, 1]])
    assert watch.learned.empty


def test_filler_in_any_script():
    rng = random.Random(0)
    assert all(map(is_filler, ["!" * 12, "111111111111", "42 " + "好的" * 9, "ha" * 30, "7" + "\n" * 9]))
    assert not any(
        map(is_filler, ["", "  ", "1000", "Mississippi", prose(rng, 400), prose(rng, 400, CHINESE_LIKE, "")])
    )
