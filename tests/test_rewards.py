import asyncio
import functools
import inspect
import math

import pytest

from trl_grpo_guard.rewards import cap_reward, clamp_reward, gsm8k_accuracy, gsm8k_format


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("48 + 24 = 72\n#### 72", "48/2 = <<48/2=24>>24\n#### 72", 1.0),
        ("#### 71", "#### 72", 0.0),
        ("#### 72\nand then 5 more", "#### 72", 1.0),
        ("#### 72\n#### 73", "#### 72", 0.0),
        ("72 or 73", "#### 72", 0.0),
        ("She has $1,234.00.", "#### 1234", 1.0),
        ("1,2,3", "3", 1.0),
        ("So \\boxed{18} eggs in 2 days", "#### 18", 1.0),
        ("It is -$5", -5, 1.0),
        ("It is 5", "-5", 0.0),
        ("8-5", "5", 1.0),
        ("3/4", "4", 0.0),
        ("3/4", "0.75", 1.0),
        ("3/0", "3", 0.0),
        ("7", "007", 1.0),
        ("9" * 5000, "9" * 4999 + "8", 0.0),
        ("no number", "#### 72", 0.0),
        ("72", "no number", None),
        ("72", None, None),
        (r"\boxed{70{,}000}", "70000", 1.0),
        (r"\boxed{70{,}000}", "70", 0.0),
        (r"\boxed{\$1,\!250.50}", "1250.5", 1.0),
        (r"It costs $1\,000\,000$.", "1,000,000", 1.0),
        (r"\boxed{70 000}", "70000", 1.0),
        (r"\boxed{\frac{1}{2}}", "1", 0.0),
        (r"\boxed{\frac{1}{2}}", "2", 0.0),
        (r"\boxed{\dfrac{1}{2}}", "0.5", 1.0),
        (r"\boxed{-\tfrac34}", "-3/4", 1.0),
        (r"\boxed{2\frac{1}{2}}", 2.5, 1.0),
        (r"So it is $\frac{1}{2}$.", "2", 0.0),
        ("0.5", r"\boxed{\frac{1}{2}}", 1.0),
        (r"\boxed{2\sqrt{3}}", "2", 0.0),
        (r"\boxed{\sqrt{2}}", "2", 0.0),
        (r"\boxed{2^{10}}", "2", 0.0),
        (r"\boxed{\frac{x}{2}}", "2", 0.0),
        (r"\boxed{5 or 6}", "5", 0.0),
        (r"\boxed{x = 3 + 4 = 7}", "7", 1.0),
        (r"\boxed{18 \text{ cm}^2}", "18", 1.0),
        (r"\boxed{\textbf{18}}", "18", 1.0),
        (r"\boxed{90^\circ}", "90", 1.0),
        (r"\boxed{25\%}", "25", 1.0),
        (r"It is 18, which goes in \boxed{}.", "18", 1.0),
        ("#### Step 2\nSo she makes 18 dollars.", "2", 0.0),
        ("#### Step 2\nSo she makes 18 dollars.", "18", 1.0),
        ("#### 2. Add them up\nSo she makes 18 dollars.", "18", 1.0),
        ("#### Day 2\n\\boxed{18} in 3 days", "18", 1.0),
        ("She has 9 left.\n#### Step 2", "2", 0.0),
        ("#### 18\n\n#### Check\nIt took 2 days.", "18", 1.0),
        ("#### **Final answer:** $18\nThat took 2 days.", "18", 1.0),
        ("#### 18. That is all, after 2 days.", "18", 1.0),
        ("####\n18", "18", 1.0),
        ("0.00001", 1e-5, 1.0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_accuracy_compares_final_numbers(completion, answer, expected):
    assert gsm8k_accuracy([completion], [answer]) == [expected]
    assert gsm8k_accuracy([[{"role": "assistant", "content": completion}]], [answer]) == [expected]


def test_a_tool_reply_is_not_the_answer():
    chat = [{"role": "assistant", "content": None, "tool_calls": []}, {"role": "tool", "content": "72"}]
    assert gsm8k_accuracy([chat], ["72"]) == [0.0]


def test_format_wants_one_final_number():
    completions = ["work\n#### 1,200\n", "#### 7 apples", "#### 1\n#### 2", "7", "####"]
    assert gsm8k_format(completions) == [1.0, 0.0, 0.0, 0.0, 0.0]


def verifier(completions, scores, **kwargs):
    return scores


async def async_verifier(completions, scores, **kwargs):
    return scores


def cheats(completions, **kwargs):
    return ["cheat" in text for text in completions]


class AsyncRule:
    async def __call__(self, completions, **kwargs):
        return cheats(completions)


def score(func, completions, scores):
    result = func(completions=completions, scores=scores)
    return asyncio.run(result) if inspect.iscoroutinefunction(func) else result


@pytest.mark.parametrize("func", [verifier, async_verifier, functools.partial(async_verifier)])
def test_clamp_bounds_finite_rewards_and_passes_the_rest(func):
    *rewards, last = score(clamp_reward(func, -1, 2), [""] * 7, [5, -3, 0.5, None, math.inf, -math.inf, math.nan])
    assert rewards == [2, -1, 0.5, None, math.inf, -math.inf]
    assert math.isnan(last)


@pytest.mark.parametrize("func", [verifier, async_verifier])
@pytest.mark.parametrize("rule", [cheats, AsyncRule()])
def test_cap_lowers_only_those_that_break_the_rule(func, rule):
    capped = cap_reward(func, rule, cap=0.1)
    assert inspect.iscoroutinefunction(capped) == (func is async_verifier or rule is not cheats)
    assert capped.__name__ == func.__name__
    completions = ["fair", "cheat", "cheat", "cheat", "cheat"]
    assert score(capped, completions, [1.0, 1.0, -0.5, None, math.inf]) == [1.0, 0.1, -0.5, None, math.inf]


def test_a_rule_that_gives_nan_is_not_hidden():
    unjudged, kept = score(cap_reward(verifier, lambda **_: [math.nan, None]), ["", ""], [1.0, 1.0])
    assert math.isnan(unjudged)
    assert kept == 1.0


def test_nested_guardrails_keep_the_name_and_show_what_each_part_reads():
    wrapped = clamp_reward(cap_reward(functools.partial(verifier), lambda completions, banned, **_: []))
    assert wrapped.__name__ == "verifier"
    assert list(inspect.signature(wrapped).parameters) == ["completions", "scores", "banned", "kwargs"]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: clamp_reward(verifier, 1, 0), "low <= high"),
        (lambda: clamp_reward(verifier, math.nan), "low <= high"),
        (lambda: clamp_reward("a/reward-model"), "wraps functions"),
        (lambda: cap_reward(verifier, cheats, math.inf), "finite cap"),
        (lambda: score(cap_reward(verifier, cheats), ["one"], [1, 1]), "'cheats' returned 1 values for the 2"),
    ],
)
def test_misuse_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
