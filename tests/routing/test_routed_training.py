"""Routing in the real trainer. Each row's `kind` scripts the rewards of its group."""

from collections import Counter
from itertools import groupby

import pytest
import torch
from datasets import Dataset

from tests.support.routing import Script, kinds, routed
from tests.support.tiny import (
    early_letters,
    finding,
    give_up,
    logged,
    look,
    make_trainer,
    problems,
    prompts,
    train,
    weights,
)
from trl_grpo_guard import hint_stages, read_run

pytestmark = pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1)


def test_each_kind_of_group_takes_its_route(tmp_path):
    trainer, _ = routed(tmp_path, kinds("mixed", "right", "wrong", "none"), max_steps=1, refill_rounds=0)
    shares = {
        route: logged(trainer, f"guard/groups/{route}") for route in ("train", "mastered", "unsolved", "unscored")
    }
    assert list(shares.values()) == [[0.25]] * 4
    assert [task.status for task in trainer.ledger] == ["learning", "mastered", "resting", "learning"]
    assert trainer.ledger["row 1"].success_rate == 1
    assert str(trainer.ledger).splitlines()[1].split() == ["row", "2", "resting", "1/1", "0.00", "1", "0"]


def test_refills_take_unseen_rows_and_stop_at_the_limit(tmp_path):
    _, script = routed(tmp_path, kinds("mixed", "wrong", count=32), max_steps=1, refill_rounds=5)
    assert [[row["id"] for row in batch] for batch in script.batches] == [[0, 1, 2, 3], [4, 5], [6]]
    _, script = routed(tmp_path, kinds("wrong", count=32), max_steps=2)
    assert len(script.batches) == 6


@pytest.mark.parametrize(
    ("kind", "steps", "severity"), [("right", 11, "info"), ("wrong", 14, "warning"), ("none", 3, None)]
)
def test_a_batch_with_nothing_left_makes_no_update_and_that_is_said(tmp_path, kind, steps, severity):
    options = {"group_routing": True, "beta": 0.1, "weight_decay": 0.1, "max_steps": steps, "entropy_coef": 0.1}
    options |= {"refill_rounds": 1, "max_completion_length": 1}
    trainer = make_trainer(tmp_path, train_dataset=kinds(kind, count=4), reward_funcs=Script(), **options)
    before = weights(trainer)
    trainer.train()
    assert torch.equal(before, weights(trainer))
    assert not trainer.optimizer.state
    assert trainer.state.global_step == steps
    if severity:
        assert finding(trainer, "routing.idle").severity == severity
        assert "since step 0" in finding(trainer, "routing.idle").message


def test_rollouts_go_to_what_can_be_learned(tmp_path):
    rows = kinds("mixed", "right", "right", "wrong", count=8)
    trainer, script = routed(tmp_path, rows, max_steps=30, blocked_after=3, task_column=None)
    late = Counter(row["kind"] for batch in script.batches[-20:] for row in batch)
    assert late["wrong"] == 0
    assert 0 < late["right"] <= 0.11 * late.total()
    assert trainer.ledger.counts() == {"blocked": 2, "staged": 0, "resting": 0, "learning": 2, "mastered": 4}
    assert {task.skipped_while for task in trainer.ledger if task.status == "mastered"} == {"mastered"}
    assert finding(trainer, "path.blocked").evidence["samples"][0]["prompt"] == rows[3]["prompt"]
    assert set(logged(trainer, "guard/success/review")) == {1}


def test_forgetting_is_caught_and_the_task_trains_again(tmp_path):
    trainer, script = routed(tmp_path, kinds("mixed", "mixed", "mixed", "forgotten"), max_steps=10)
    assert 0.5 in logged(trainer, "guard/success/review")
    assert trainer.ledger["row 3"].status == "learning"
    assert any(row["id"] == 3 for row in script.batches[-1])


def test_noise_that_never_succeeds_is_blocked_whatever_its_std(tmp_path):
    trainer, _ = routed(tmp_path, kinds("mixed", "noisy"), task_column="kind", max_steps=8, blocked_after=4)
    assert trainer.ledger["noisy"].status == "blocked"
    assert logged(trainer, "guard/groups/train")[0] == 1
    assert max(logged(trainer, "guard/groups/blocked")) > 0


@pytest.mark.parametrize("source", ["function", "column"])
def test_stages_unlock_in_order_and_never_count_as_success(tmp_path, source):
    stages = [{"kind": "right", "level": 1}, {"kind": "right", "level": 2}]
    rows = kinds("wrong", "noisy", "noisy", "noisy", count=200)
    if source == "column":
        options = {}
        rows = rows.add_column("stages", [stages] + [[]] * 199)
    else:
        options = {"stage_func": lambda row: stages if row["id"] == 0 else []}
    trainer, script = routed(tmp_path, rows, max_steps=4, **options)
    assert [row.get("level") for batch in script.batches for row in batch if row["id"] == 0] == [None, 1, 2, None]
    assert logged(trainer, "guard/success/stage") == [1, 1]
    assert read_run(tmp_path / "run").rollouts.query("kind == 'stage'")["stage"].unique().tolist() == [
        "stage 1 of 3: kind='right', level=1",
        "stage 2 of 3: kind='right', level=2",
    ]
    assert set(logged(trainer, "guard/success/fresh")) == {0}
    assert max(logged(trainer, "reward")) < 0.3
    assert trainer.ledger["row 0"].success_rate == 0


@pytest.mark.parametrize("chat", [False, True])
def test_hints_go_into_the_prompt_and_shrink(tmp_path, chat):
    seen = []

    def needs_a_hint(prompts, **kwargs):
        texts = [prompt[-1]["content"] if chat else prompt for prompt in prompts]
        seen.extend(text.count("h") for text in texts[::4] if text.startswith("a a"))
        return [float("h" in text) for text in texts]

    rows = prompts(4, chat=chat, solution=["h h h h"] * 4)
    stages = hint_stages("solution", template=" {hint}")
    options = {"group_routing": True, "refill_rounds": 0, "shuffle_dataset": False, "max_steps": 8}
    options["max_completion_length"] = 1
    make_trainer(tmp_path, train_dataset=rows, reward_funcs=needs_a_hint, stage_func=stages, **options).train()
    assert [shown for shown, _ in groupby(seen)][:5] == [0, 3, 2, 1, 0]


def test_a_blocked_task_is_tried_at_once_when_a_tool_is_added(tmp_path):
    options = {"task_column": "kind", "blocked_after": 2, "save_strategy": "steps", "save_steps": 6}
    first, _ = routed(tmp_path, kinds("mixed", "wrong", chat=True), tools=[look], max_steps=6, **options)
    assert first.ledger["wrong"].status == "blocked"
    for tools, tried in (([look], False), ([look, give_up], True)):
        script = Script()
        options |= {"train_dataset": kinds("mixed", "wrong", chat=True), "group_routing": True, "save_strategy": "no"}
        make_trainer(tmp_path, reward_funcs=script, tools=tools, max_steps=7, **options).train(True)
        assert any(row["kind"] == "wrong" for row in script.batches[0]) == tried


def test_an_environment_with_no_dataset_gets_filtering_and_refill(tmp_path):
    class Counting:
        resets = 0

        def reset(self, **row):
            self.number, Counting.resets = Counting.resets, Counting.resets + 1
            return "a b"

        def get_reward(self):
            return float(self.number % 8 == 0)

    trainer = make_trainer(
        tmp_path, environment_factory=Counting, train_dataset=None, reward_funcs=None, group_routing=True
    )
    trainer.train()
    assert trainer.ledger is None
    assert logged(trainer, "guard/routing/refill_rounds")[0] == 2
    assert logged(trainer, "guard/routing/filled")[0] == 1


@pytest.mark.parametrize(
    ("options", "streaming"),
    [
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}, True),
        ({"num_iterations": 2, "beta": 0.1}, False),
        ({"per_device_train_batch_size": 8, "steps_per_generation": 2}, True),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, False),
    ],
)
def test_streams_accumulation_and_reuse(tmp_path, options, streaming):
    rows = kinds("mixed", "right", "wrong", count=12)
    source = rows.to_iterable_dataset() if streaming else rows
    trainer, _ = routed(tmp_path, source, max_steps=6, max_completion_length=2, **options)
    assert trainer.ledger.counts()["mastered"] == 4
    assert not any(logged(trainer, "guard/update/skipped"))
    assert max(logged(trainer, "guard/ratio/sampler_gap")) < 1e-5


def test_steps_and_schedule_stay_stock_and_evaluation_is_not_routed(tmp_path):
    options = {"max_steps": -1, "num_train_epochs": 2, "lr_scheduler_type": "linear", "eval_dataset": kinds("right")}
    rows = kinds("mixed", "wrong", count=10)
    guarded, script = routed(tmp_path, rows, **options)
    stock = make_trainer(tmp_path, stock=True, train_dataset=rows, reward_funcs=Script(), **options)
    stock.train()
    assert logged(guarded, "learning_rate") == logged(stock, "learning_rate")
    script.batches.clear()
    before = list(guarded.ledger)
    assert guarded.evaluate()["eval_reward"] == pytest.approx(0.96)
    assert sum(map(len, script.batches)) == 4
    assert list(guarded.ledger) == before


def test_routed_out_rows_pass_through_neither_policy_nor_reference(tmp_path):
    options = {"group_routing": True, "refill_rounds": 0, "beta": 0.1, "max_steps": 1, "num_iterations": 2}
    trainer = make_trainer(
        tmp_path, train_dataset=kinds("mixed", "right"), reward_funcs=Script(), share_prefixes=False, **options
    )
    scored = []
    for model in (trainer.model, trainer.ref_model):
        model.register_forward_pre_hook(
            lambda _, __, inputs: scored.append(len(inputs["input_ids"])) if "labels" in inputs else None,
            with_kwargs=True,
        )
    trainer.train()
    assert scored == [8, 8, 8]


def test_rewards_on_another_scale_are_reported(tmp_path):
    def out_of_ten(completion_ids, **kwargs):
        return [10 * score for score in early_letters(completion_ids)]

    trainer = make_trainer(tmp_path, reward_funcs=out_of_ten, group_routing=True)
    trainer.train()
    assert problems(trainer) == {"routing.scale"}
    assert "success_threshold" in trainer.findings[0].fix and "min_group_std" in trainer.findings[0].fix


def test_success_is_decided_by_the_named_reward(tmp_path):
    def tidy(completions, **kwargs):
        return [1.0] * len(completions)

    with pytest.raises(ValueError, match="needs success_reward: one of Script, tidy, total"):
        make_trainer(tmp_path, reward_funcs=[Script(), tidy], group_routing=True)
    with pytest.raises(ValueError, match="Did you mean 'tidy'"):
        make_trainer(tmp_path, reward_funcs=[Script(), tidy], group_routing=True, success_reward="tidi")
    for judge, route in (("Script", "unsolved"), ("total", "mastered")):
        options = {"group_routing": True, "success_reward": judge, "max_steps": 1, "train_dataset": kinds("wrong")}
        trainer = make_trainer(tmp_path, reward_funcs=[Script(), tidy], **options)
        trainer.train()
        assert logged(trainer, f"guard/groups/{route}") == [1]


def test_bad_routing_input_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"task_column='knd'.*Did you mean 'kind'"):
        routed(tmp_path, kinds("wrong"), task_column="knd")
    with pytest.raises(ValueError, match=r"stage_func must give a list of dicts.*row 0"):
        routed(tmp_path, kinds("wrong"), stage_func=lambda row: "easy")
    with pytest.raises(ValueError, match="stages column of row 0 is not JSON"):
        routed(tmp_path, Dataset.from_list([{**row, "stages": "[{"} for row in kinds("wrong")]))
    with pytest.warns(UserWarning, match="stage_func will have no effect"):
        make_trainer(tmp_path, stage_func=lambda row: [])


def test_tasks_whose_long_names_differ_only_at_the_end_are_told_apart(tmp_path):
    names = {kind: "a task with a name of more than forty bytes: " + kind for kind in ("right", "mixed")}
    rows = kinds("right", "mixed", count=16).map(lambda row: {"task": names[row["kind"]]})
    options = {"train_dataset": rows, "group_routing": True, "task_column": "task", "save_strategy": "steps"}
    options["max_completion_length"] = 1
    trainer = train(tmp_path, reward_funcs=Script(), max_steps=6, save_steps=6, **options)
    resumed = make_trainer(tmp_path, reward_funcs=Script(), max_steps=6, **options)
    resumed.train(True)
    for ledger in (trainer.ledger, resumed.ledger):
        assert [ledger[name].status for name in names.values()] == ["mastered", "learning"]
