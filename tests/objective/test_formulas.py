import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tiny import WORDS, make_tokenizer
from trl_grpo_guard import audit_ratio, steps_by_delimiter, steps_by_turn
from trl_grpo_guard.monitor.history import History
from trl_grpo_guard.monitor.records import RunFacts
from trl_grpo_guard.objective.advantages import checked_steps, outcome_advantages, step_advantages, step_statistics
from trl_grpo_guard.objective.loss import (
    correction_totals,
    correction_weights,
    drift_totals,
    kl_totals,
    log_ratio_by_row,
    segment_mean,
    token_kl,
)
from trl_grpo_guard.objective.metrics import kept_by_half, next_beta, steer
from trl_grpo_guard.settings import RunSettings


def test_the_worked_example():
    rewards = np.array([0.92, 0.31, 0.68, 0.14]).reshape(1, 4, 1)
    advantages = outcome_advantages(rewards, [1.0], 0.0, "group", "sum_then_normalize")
    assert advantages[0] == pytest.approx([1.154, -0.573, 0.474, -1.055], abs=1e-3)


def test_a_turn_is_an_unbroken_run_of_model_tokens():
    values, mask = torch.tensor([[1.0, 3.0, 9.0, 5.0, 9.0]]), torch.tensor([[1, 1, 0, 1, 0]]).bool()
    assert segment_mean(values, mask, "turn").tolist() == [[2, 2, 0, 5, 0]]
    assert segment_mean(values, mask, "sequence").tolist() == [[3, 3, 0, 3, 0]]


@pytest.mark.parametrize(
    ("beta", "kl", "expected"),
    [(0.1, 0.16, 0.15), (0.15, 0.04, 0.1), (0.1, 0.14, 0.1), (0.1, 0.06, 0.1), (0.9, 5, 1.0), (0.012, 0, 0.01),
     (0.1, math.nan, 0.1), (0.1, math.inf, 0.1), (0.1, None, 0.1)],
)  # fmt: skip
def test_beta_steps_toward_the_target_within_its_bounds(beta, kl, expected):
    assert next_beta(beta, kl, RunSettings()) == pytest.approx(expected)


@pytest.mark.parametrize(("is_in_doubt", "expected"), [(False, 0.01), (True, 1.0)])
def test_with_no_target_beta_resists_only_a_kl_that_earns_nothing(is_in_doubt, expected):
    history, beta = History(RunFacts()), 0.05
    for history.step in range(1, 101):
        history.add("kl", kl := history.step / 100, 1)
        beta = steer(history, beta, kl, is_in_doubt and history.step > 50)
    assert beta == expected


def test_a_capped_token_has_no_gradient_even_when_it_would_overflow():
    logps = torch.tensor([[-200.0, -1.0]], requires_grad=True)
    kl = token_kl(logps, torch.tensor([[-1.0, -0.5]]), clamp=10.0)
    kl.sum().backward()
    assert kl[0].tolist() == pytest.approx([10, math.exp(0.5) - 1.5])
    assert logps.grad[0].tolist() == pytest.approx([0, 1 - math.exp(0.5)])


def test_weight_by_length_splits_rows_in_two():
    assert kept_by_half(np.array([1.0, 2.0, 1.0]), np.array([1.0, 1.0, 0.0])) == (0.75, 0.25)


def test_step_credit_sums_the_steps_that_end_at_or_after_a_token():
    assert step_advantages([(1, 2.0), (3, -1.0)], 0.0, 1.0, 5) == pytest.approx([1, 1, -1, -1, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("row", "message"),
    [([(3, 1.0)], "index 3 is not a token"), ([(-1, 1.0)], "index -1"), ([(0.5, 1.0)], "index 0.5"),
     ([(0, math.nan)], "finite number"), ([(0, "good")], "finite number"), ([(1, 1.0)], "tool reply"),
     ([1.0], r"an \(index, reward\) pair"), (1.0, "a list of")],
)  # fmt: skip
def test_bad_steps_name_the_function_and_the_row(row, message):
    with pytest.raises(ValueError, match=f"'judge', row 1: .*{message}"):
        checked_steps([None, row], "judge", [[1, 0, 1]] * 2)


def test_helpers_cut_steps_by_turn_and_by_delimiter():
    ids = [WORDS.index(word) for word in ("a", "j", "b", "<eos>", "<tool>", "j", "c", "j", "<eos>")]
    batch = {"completion_ids": [ids], "model_masks": [[1, 1, 1, 1, 0, 0, 1, 1, 1]], "tokenizer": make_tokenizer()}

    def describe(step, earlier, prompt, answer, **row):
        return step, len(earlier), prompt + answer

    batch |= {"prompts": ["p"], "answer": ["q"], "trainer_state": None}
    assert steps_by_turn(describe)(**batch) == [[(3, ("a j b", 0, "pq")), (8, ("c j", 1, "pq"))]]
    cut = steps_by_delimiter(describe, "j")(**batch)
    assert [(end, step) for end, (step, _, _) in cut[0]] == [(1, "a j"), (3, "b"), (7, "c j")]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(0, 4), st.sampled_from([0.0, -1e4, 50.0, math.nan, math.inf]))
def test_padding_and_masked_tokens_never_change_a_result(seed, padding, junk):
    generator = torch.Generator().manual_seed(seed)
    first, second = -torch.rand(2, 3, 7, generator=generator) * 3
    mask = torch.rand(3, 7, generator=generator) < 0.7
    mask[:, 0] = True

    def results(first, second, mask):
        values = [segment_mean(first - second, mask, level)[mask] for level in ("token", "turn", "sequence")]
        values += [
            log_ratio_by_row(first, second, mask, 1.0),
            *map(torch.tensor, kl_totals(token_kl(first, second), mask, 1.0).read().values()),
        ]
        values += drift_totals(first - second, torch.tensor([[1.0], [-1.0], [0.5]]), mask, 0.2, 0.2).values()
        for mode in ("token_mask", "sequence_truncate"):
            values += correction_totals(correction_weights(first, second, mask, mode, 0.5, 2.0), mask).values()
        audit = audit_ratio(first, second, mask)
        values.append(torch.tensor([audit.gap, audit.gap_p90, audit.kl, audit.chi2, audit.ess]))
        return torch.cat([value.flatten().double() for value in values])

    def spoiled(values):
        return torch.nn.functional.pad(values.masked_fill(~mask, junk), (0, padding), value=junk)

    changed = results(spoiled(first), spoiled(second * 1.0), torch.nn.functional.pad(mask, (0, padding)))
    torch.testing.assert_close(changed, results(first, second, mask), rtol=1e-5, atol=1e-6)


def test_step_rewards_have_a_spread_only_where_they_tell_rollouts_apart():
    differ, alike, one_value = (
        [[(0, 1.0)], [(0, 3.0), (2, 5.0)]],
        [[(0, 1.0), (1, 2.0)]] * 2,
        [[(0, 0.7)] * 4, [(0, 0.7)]],
    )
    mean, std = step_statistics([*differ, *alike, *one_value], 2)
    assert mean[0] == 3 and std.tolist() == [2, 0, 0]
