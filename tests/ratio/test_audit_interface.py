import math

import pytest
import torch

from tests.support.faults import FAULTS, edited
from tests.support.samplers import Rollout
from tests.support.tiny import make_trainer, problems, train, weights
from trl_grpo_guard import audit_ratio
from trl_grpo_guard.checks.measurements import choice_entropy
from trl_grpo_guard.ratio.logps import ratio_metrics, ratio_totals

pytestmark = pytest.mark.tiny(num_hidden_layers=1)


def test_the_audit_on_plain_tensors():
    trainer = torch.tensor([[0.5, 0.25, 0.9, 0.5, 0.5]]).log()
    sampler = torch.tensor([[0.25, 0.5, 0.1, 0.5, math.nan]]).log()
    audit = audit_ratio(trainer, sampler, torch.tensor([[1, 1, 0, 1, 1]]))  # ρ is 2, 0.5 and 1
    assert (audit.tokens, audit.worst[-1]) == (3, (0, 3))
    assert (audit.gap, audit.gap_max, audit.kl) == pytest.approx((2 * math.log(2) / 3, math.log(2), 0), abs=1e-6)
    assert (audit.k3, audit.chi2, audit.ess) == pytest.approx((1 / 6, 0.75, 49 / 63))
    assert audit.by_turn == pytest.approx({"1": math.log(2), "2": 0})
    assert list(audit.by_position) == ["0", "1", "2-3"]


def test_the_audit_refuses_what_it_cannot_compare():
    with pytest.raises(ValueError, match=r"\(2, 3\), \(2, 4\)"):
        audit_ratio(torch.zeros(2, 3), torch.zeros(2, 4))
    with pytest.raises(ValueError, match="No token can be compared"):
        audit_ratio(torch.zeros(2, 3), torch.zeros(2, 3), torch.zeros(2, 3))


def test_logged_quantiles_are_within_six_percent_of_exact_ones():
    gaps = torch.rand(8, 500, generator=torch.Generator().manual_seed(0)) ** 3
    totals = ratio_totals(-gaps, torch.zeros_like(gaps), torch.ones_like(gaps).bool()).read()
    metrics, exact = (ratio_metrics(totals), audit_ratio(-gaps, 0 * gaps))
    for name in ("p50", "p90", "p99"):
        assert metrics[f"sampler_gap_{name}"] == pytest.approx(getattr(exact, f"gap_{name}"), rel=0.06)


def test_entropy_over_the_choice_of_tool():
    assert (choice_entropy([5] * 7), choice_entropy([114, *[1] * 6])) == pytest.approx((1.95, 0.29), abs=0.005)


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        (Rollout(lambda output, _: output["completion_ids"].pop()), "completion_ids with 15 rows, for 16 prompts"),
        (Rollout(lambda output, _: output["logprobs"][3].append(0.0)), "bad logprobs in row 3: it has"),
        (
            Rollout(lambda output, _: output["completion_ids"][2].clear()),
            "bad completion_ids in row 2: it has 0 tokens",
        ),
        (Rollout(lambda output, _: output["env_mask"][5].pop(), tool_turn=True), "bad env_mask in row 5"),
        (Rollout(lambda output, _: output.update(score=[1.0])), "score with 1 rows"),
        (edited("logprobs", lambda row: [[logp] for logp in row]), "bad logprobs in row 0: it must hold one number"),
        (edited("logprobs", sum), "bad logprobs in row 0: it has a float in place of a list"),
        (edited("prompt_ids", lambda row: list(map(str, row))), "bad prompt_ids in row 0"),
        (lambda prompts, trainer: None, "must return a dict"),
    ],
)
def test_a_rollout_of_the_wrong_shape_is_named(tmp_path, rollout, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path, rollout_func=rollout, share_prefixes=False, max_completion_length=2)


@pytest.mark.parametrize("code", ["ratio.dropout", "ratio.padding", "mask.foreign_tokens", "reference.mismatch"])
def test_diagnose_finds_faults_and_changes_nothing(tmp_path, code):
    trainer = make_trainer(tmp_path, group_routing=True, success_threshold=0.1, **next(iter(FAULTS[code].values()))())
    before, modes = weights(trainer), [module.training for module in trainer.model.modules()]
    diagnosis = trainer.diagnose()
    assert problems(diagnosis) == {code}
    assert diagnosis.verdict.headline.startswith(f"fix {code} first")
    assert torch.equal(before, weights(trainer)) and modes == [module.training for module in trainer.model.modules()]
    assert trainer.findings == list(trainer.ledger) == []
    assert not (tmp_path / "run/guard").exists()


def test_diagnose_after_training_does_not_blame_the_reference(tmp_path):
    diagnosis = train(tmp_path, beta=0.1, max_steps=1, share_prefixes=False, max_completion_length=3).diagnose()
    assert diagnosis == []
    assert {link.name: link.status for link in diagnosis.verdict.links}["reference"] == "not checked"
