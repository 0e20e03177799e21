import math
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from benchmarks.routing import tool_desk
from benchmarks.routing.tool_desk import CachingTokenizer, evaluate
from tests.support.tiny import logged
from trl_grpo_guard import GuardedGRPOConfig, GuardedGRPOTrainer
from trl_grpo_guard.demo import desk, long_desk, run
from trl_grpo_guard.demo.run import TokenBudget, cpu_settings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(desk, "STEPS", 200)
        patch.setattr(desk, "BATCH", 24)
        return desk.build_model(str(tmp_path_factory.mktemp("desk")))


def own_tokens(ids, tokenizer):
    """Count what the model said: a tool's reply takes the three tokens after an end of turn."""
    count = position = 0
    while position < len(ids):
        count += 1
        position += 4 if ids[position] == tokenizer.eos_token_id else 1
    return count


@pytest.mark.parametrize("guarded", [False, True])
def test_the_budget_counts_the_models_own_tokens_of_every_round(folder, tmp_path, guarded):
    tokenizer, counted, totals = CachingTokenizer.from_pretrained(folder), [], []

    def count(completion_ids, **_):
        counted.extend(own_tokens(ids, tokenizer) for ids in completion_ids)
        return [0.0] * len(completion_ids)

    config = {"output_dir": str(tmp_path), **cpu_settings(), **tool_desk.ROLLOUTS}
    routing = tool_desk.ROUTING | {"success_reward": "Desk", "refill_rounds": 2}
    args = GuardedGRPOConfig(**config, **routing) if guarded else GRPOConfig(**config)
    (GuardedGRPOTrainer if guarded else GRPOTrainer)(
        AutoModelForCausalLM.from_pretrained(folder),
        reward_funcs=count,
        args=args,
        processing_class=tokenizer,
        train_dataset=desk.build_dataset()["train"],
        environment_factory=desk.Desk,
        callbacks=[TokenBudget(1000, lambda tokens, step: totals.append(tokens))],
    ).train()
    assert totals[-2] < 1000 <= totals[-1] == sum(counted)
    assert (len(counted) > 64 * len(totals)) == guarded


def test_the_evaluation_agrees_with_trls_tool_loop(folder, tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), CachingTokenizer.from_pretrained(folder)
    tickets = desk.build_dataset()["test"]
    ours = sum(evaluate(model, tokenizer, tickets.to_list()).by_kind.values()) / 6
    solved = []

    def watch(environments, **_):
        solved.extend(one.get_reward() > 0.9 for one in environments)
        return [0.0] * len(environments)

    config = {**cpu_settings(), **tool_desk.ROLLOUTS, "num_generations_eval": 1, "per_device_eval_batch_size": 300}
    GRPOTrainer(
        model,
        reward_funcs=watch,
        args=GRPOConfig(str(tmp_path), **config),
        processing_class=tokenizer,
        train_dataset=tickets,
        environment_factory=desk.Desk,
    ).evaluate(tickets)
    error = math.sqrt(2 * ours * (1 - ours) / len(tickets))
    assert ours > 0.1
    assert sum(solved) / len(solved) == pytest.approx(ours, abs=4 * error)


def test_the_manual_s_example_climbs_its_stages_with_step_rewards(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(desk, "build_model", lambda _: folder)
    page = (Path(__file__).parents[2] / "docs/example.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    names = {}
    exec(script.replace("max_steps=100", "max_steps=12, logging_steps=4"), names)
    trainer = names["trainer"]
    task = trainer.ledger["missing items"]
    assert task.stage > 1 and task.stages == 6 and max(logged(trainer, "guard/routing/stage_share")) > 0.5
    assert not [found for found in trainer.findings if found.severity == "error"]


@mock.patch.dict(os.environ)
def test_the_demo_runs_twice_in_one_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(long_desk, "STEPS", 2)
    monkeypatch.setattr(desk, "TRAIN_ROWS", 100)
    monkeypatch.setattr(desk, "TEST_ROWS", 20)
    monkeypatch.setattr(run, "FEWEST_COLLAPSE_STEPS", 2)
    monkeypatch.setitem(run.GOING_ON, "save_steps", 1)
    monkeypatch.delenv("WANDB_MODE")
    for steps in (2, 1):
        run.run_demo(tmp_path, steps=steps, seed=0)
        printed = capsys.readouterr().out
        report = tmp_path / "guarded" / "guard" / "report.html"
        assert "partial, 9 calls" in printed and "ledger" in printed and str(report) in printed
        assert ("rolled-back" in printed, "is left out" in printed) == (steps == 2, steps == 1)
        assert "'loss'" not in printed and "Steered rate" in printed
        assert report.stat().st_size
        report.unlink()
    assert (tmp_path / "stock" / "trainer_state.json").exists()
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 2
