"""What a run gets when it has stages: hints, credit for the scored tokens, defaults, and the account at its end."""

import json
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.faults import lora
from tests.support.routing import Script, kinds, routed
from tests.support.tiny import finding, load_model, logged, make_trainer, prompts
from trl_grpo_guard.routing.assembly import deciding_length
from trl_grpo_guard.routing.stages import hints_from

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)
STAGED = {"group_routing": True, "stage_func": lambda row: [{"level": 1}]}


@pytest.mark.parametrize(
    ("solution", "hints"),
    [
        ("A is 2.\nB is 3.\nC is 5.\nD is 8.\n#### 8", ["A is 2.\nB is 3.\nC is 5.", "A is 2.\nB is 3.", "A is 2."]),
        ("A is 2.\nB is 1,200.\nC is B.\nSo is D.\n#### 1200", ["A is 2."]),
        ("It is $8.00 each.\nThere is one.\n#### 8", []),
        ("A is 18.\nB is 0.8.\n#### 8", ["A is 18.\nB is 0.8.", "A is 18."]),
        ("Mr. Li has 3. Dr. Wu has 4. So \\boxed{7}.", ["Mr. Li has 3. Dr. Wu has 4.", "Mr. Li has 3."]),
        ("Think of France. Paris is its capital. The answer is Paris.", ["Think of France."]),
        ("It is day 18.\nThe year is 2025.\nSo 2025-04-18.", ["It is day 18.\nThe year is 2025.", "It is day 18."]),
        ("The year is 2025.\nIt is 2025-04-18.\nSo.\n#### 2025-04-18", ["The year is 2025."]),
        ("On 2025-04-18 it rains.\nOn 18 days.\nSo 18.", []),
        ("find cancel refund notify", ["find cancel refund", "find cancel", "find"]),
    ],
)
def test_a_hint_ends_with_a_step_and_before_the_answer(solution, hints):
    assert hints_from(solution, (0.75, 0.5, 0.25)) == hints


@pytest.mark.parametrize(
    ("right", "wrong", "length"),
    [
        (["abx", "aby"], ["acx", "zbx"], 2),
        (["abx", "abx"], ["zbx"], 1),
        (["abx", "cbx"], ["zbx"], None),
        (["abx", "aby"], ["abz"], None),
        (["abx"], ["zbx"], None),
    ],
)
def test_the_start_that_tells_right_from_wrong(right, wrong, length):
    completions = [list(text.encode()) for text in right + wrong]
    assert deciding_length(completions, [True] * len(right) + [False] * len(wrong)) == length


@pytest.mark.parametrize(("stage", "credited"), [({"level": 1}, 1), ({"level": 1, "prompt": "b b"}, 3)])
def test_a_stage_trains_only_the_start_that_it_scores(tmp_path, stage, credited):
    def scripted(prompts, trainer):
        ids = [[[5, 6, 7], [5, 7, 6], [6, 6, 7], [7, 5, 5]][row % 4] for row in range(len(prompts))]
        return {"prompt_ids": trainer.processing_class(prompts)["input_ids"], "completion_ids": ids, "logprobs": None}

    def first_token(completion_ids, level=None, **kwargs):
        return [float(level is not None and ids[0] == 5) for ids in completion_ids]

    options = {"group_routing": True, "stage_func": lambda row: [stage], "train_dataset": prompts(4), "max_steps": 2}
    trainer = make_trainer(tmp_path, rollout_func=scripted, reward_funcs=first_token, **options)
    seen, compute_loss = [], trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **kwargs: seen.append(inputs) or compute_loss(model, inputs, **kwargs)
    trainer.train()
    advantages = seen[-1]["advantages"].reshape(16, -1).expand(16, 3)
    assert (advantages != 0).sum(dim=0).tolist() == [16] * credited + [0] * (3 - credited)


@pytest.mark.parametrize(
    ("options", "beta", "refills", "said"),
    [
        (STAGED, 0.05, 0, "a frozen copy of the model ("),
        (STAGED | {"peft_config": lora()}, 0.05, 0, "no second model"),
        (STAGED | {"beta": 0.0, "refill_rounds": 1}, 0.0, 1, None),
        (STAGED | {"beta": 0.3}, 0.3, 0, None),
        ({"group_routing": True}, 0.0, 2, None),
    ],
)
def test_stages_get_a_kl_term_and_no_refills_unless_the_user_chose(tmp_path, capsys, options, beta, refills, said):
    trainer, _ = routed(tmp_path, kinds("wrong", count=32), max_steps=1, **options)
    assert (trainer.beta, trainer.args.beta, *logged(trainer, "guard/routing/refill_rounds")) == (beta, beta, refills)
    stored = json.loads((tmp_path / "run/guard/settings.json").read_text())
    assert (stored["beta"], stored["refill_rounds"]) == (beta, refills)
    shown = " ".join("".join(capsys.readouterr()).split())
    assert said in shown if said else "beta was not given" not in shown


def test_the_users_config_stays_as_it_was_and_a_later_zero_is_kept(tmp_path):
    plain = make_trainer(tmp_path, group_routing=True)
    args, parts = pickle.loads(pickle.dumps(plain.args)), {"train_dataset": kinds("wrong"), "reward_funcs": Script()}
    parts |= {"processing_class": plain.processing_class, "stage_func": STAGED["stage_func"]}
    assert (type(plain)(load_model(), args=args, **parts).beta, args.beta) == (0.05, 0.0)
    args.beta = 0.0
    assert type(plain)(load_model(), args=args, **parts).beta == 0.0


def test_a_kl_term_that_was_not_asked_for_never_pulls_toward_another_model(tmp_path):
    edited = load_model()
    with torch.no_grad():
        edited.lm_head.weight *= 2
    assert make_trainer(tmp_path, model=edited, **STAGED).ref_model.lm_head.weight.equal(edited.lm_head.weight)
    edited.config.name_or_path = ""
    assert make_trainer(tmp_path, model=AutoModelForCausalLM.from_config(edited.config), **STAGED).beta == 0
    assert make_trainer(tmp_path, peft_config=lora(init_lora_weights=False), **STAGED).beta == 0


@pytest.mark.parametrize(
    ("kind", "options", "trained"),
    [("gives up", STAGED, 0.5), ("gives up", {}, 1), ("noisy", STAGED, 1)],
)
def test_a_task_with_stages_is_not_trained_to_give_up(tmp_path, kind, options, trained):
    trainer, _ = routed(tmp_path, kinds("half", kind), max_steps=1, **options)
    assert logged(trainer, "guard/groups/train") == [trained]


def test_failures_are_ranked_where_even_the_first_stages_have_no_success(tmp_path):
    trainer, _ = routed(tmp_path, kinds("gives up"), max_steps=2, **STAGED)
    assert logged(trainer, "guard/groups/train") == [0, 1]


def hinted(tmp_path, **options):
    rows = kinds("wrong", count=200).add_column("solution", ["a b c d"] * 200)
    return routed(tmp_path, rows, hint_column="solution", blocked_after=4, **options)[0]


def test_hints_that_fail_on_every_row_are_given_up_and_said_to_be(tmp_path):
    trainer = hinted(tmp_path, max_steps=10)
    assert logged(trainer, "guard/routing/stage_share") == [0, 0.5, 0.5, 0.5, 0.5, 0, 0, 0.5, 0, 0]
    said = [found for found in trainer.findings if found.subject == "all rows"]
    assert [(found.code, found.step) for found in said] == [("routing.given_up", 5)]


def test_a_task_whose_hint_is_given_up_is_named(tmp_path):
    found = finding(hinted(tmp_path, max_steps=3, task_column="kind"), "routing.given_up")
    assert found.evidence["task"] == "wrong"
    assert found.summary == "it had no success in 2 steps, at the whole task, with a hint."


def test_a_blocked_task_names_its_stage_and_no_advice_asks_for_what_is_on(tmp_path):
    options = {"task_column": "kind", "blocked_after": 2, "max_steps": 12, "path_steps": 4, "signal_steps": 4}
    trainer, _ = routed(tmp_path, kinds("wrong"), **STAGED, **options)
    assert "at stage 1 of 2, so that was given up" in finding(trainer, "path.blocked").summary
    for code in ("path.none", "path.blocked", "routing.idle"):
        assert "add a stage that is easy enough to pass" in finding(trainer, code).fix
    assert not any("group_routing" in found.fix for found in trainer.findings)


def test_the_final_verdict_says_what_routing_spent_and_saved_across_a_resume(tmp_path):
    rows = kinds("mixed", "right", count=8)
    options = {"max_steps": 4, "refill_rounds": 1, "replay_fraction": 0.0, "save_strategy": "steps", "save_steps": 2}
    whole, script = routed(tmp_path, rows, **options)
    drawn = [row["kind"] for batch in script.batches for row in batch]
    said = " ".join(str(whole.verdict).split())
    assert f"Routing generated {4 * len(drawn)} rollouts" in said
    assert f"0 on stages, 0 on reviews and {4 * len(drawn) - 64} in refills. {4 * drawn.count('mixed')} had" in said
    assert "did not generate about 21 that" in said  # 16 × (0 + 2/7 + 1/2 + 1/2)
    assert "Tasks: 4 mastered, 4 learning, 0 staged, 0 resting, 0 blocked." in said
    options |= {"group_routing": True, "shuffle_dataset": False, "max_completion_length": 1}
    resumed = make_trainer(tmp_path, train_dataset=rows, reward_funcs=Script(), **options)
    resumed.train(str(tmp_path / "run/checkpoint-2"))
    assert (
        " ".join(str(resumed.verdict).split()).partition("Routing generated")[2]
        == said.partition("Routing generated")[2]
    )
