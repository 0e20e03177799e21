"""Teaching from solutions, in the real trainer."""

import json
import logging

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.support.routing import GROUPS
from tests.support.samplers import vllm_trainer
from tests.support.tiny import (
    EOS,
    WORDS,
    finding,
    give_up,
    load_model,
    logged,
    look,
    make_tokenizer,
    make_trainer,
    problems,
    prompts,
    weights,
)
from trl_grpo_guard.trainer.checkpoints import load_guard_state
from trl_grpo_guard.trainer.compat import installed_trl
from trl_grpo_guard.trainer.solutions import turns_of

pytestmark = pytest.mark.tiny(share_prefixes=False, num_hidden_layers=1)
SOLUTION = "j i h g f e"
TEACHING = {"group_routing": True, "solution_column": "solution"}
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "shuffle_dataset": False}


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def exact(completions, **_):
    return [float((text if isinstance(text, str) else text[-1]["content"]).strip() == SOLUTION) for text in completions]


def by_kind(completions, kind, **_):
    return [
        right or GROUPS[name][row % 4] for row, (right, name) in enumerate(zip(exact(completions), kind, strict=True))
    ]


def rows(solution=lambda row: SOLUTION, count=32, **columns):
    return prompts(count, solution=solution, **columns)


def taught(tmp_path, dataset=None, make=make_trainer, **options):
    options = TEACHING | {"reward_funcs": exact, "train_dataset": rows() if dataset is None else dataset} | options
    trainer = make(tmp_path, **options)
    trainer.train()
    return trainer


def gradient_of(sequences):
    """Of the summed negative log-likelihood. A sequence is a list of (text, whether it is trained)."""
    model, total = load_model(num_hidden_layers=1), 0
    for parts in sequences:
        ids = torch.tensor([token for text, _ in parts for token in ids_of(text)])
        is_trained = torch.tensor([trained for text, trained in parts for _ in text.split()])
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total = total + losses[is_trained[1:]].sum()
    total.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def start():
    return torch.cat([parameter.detach().flatten() for parameter in load_model(num_hidden_layers=1).parameters()])


def assert_adds_the_gradient_of_the_unsolved(tmp_path, tokens=7, **options):
    dataset = rows(
        lambda row: None if row == 3 else SOLUTION, kind=lambda row: ["half", "wrong", "noisy", "wrong"][row % 4]
    )
    options |= ONE_PLAIN_STEP | {"reward_funcs": by_kind, "refill_rounds": 0, "prompt_selection": "uniform"}
    without, trainer = taught(tmp_path, dataset, solution_column=None, **options), taught(tmp_path, dataset, **options)
    expected = gradient_of([[(dataset[row]["prompt"], False), (f"{SOLUTION} <eos>", True)] for row in (1, 2)])
    torch.testing.assert_close(weights(without) - weights(trainer), expected / (4 * tokens), atol=1e-5, rtol=1e-3)
    assert logged(trainer, "guard/teaching/solutions") == [2]
    for key in ("reward", "entropy", "num_tokens", "kl", "guard/ratio/sampler_gap", "guard/tokens/generated"):
        assert logged(trainer, key) == logged(without, key), key
    assert problems(trainer) == problems(without)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({"beta": 0.1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 16}, 7),
        ({"loss_type": "grpo", "importance_sampling_level": "turn", "num_iterations": 2}, 7),
        ({"loss_type": "dr_grpo", "kl_mode": "reward", "beta": 0.1}, 8),
        ({"loss_type": "luspo", "importance_sampling_level": "sequence", "num_iterations": 2}, 1),
        ({"loss_type": "vespo", "top_entropy_quantile": 0.2}, 7),
    ],
)
def test_a_group_with_no_success_adds_its_solution_s_gradient_and_nothing_else(tmp_path, options, tokens):
    assert_adds_the_gradient_of_the_unsolved(tmp_path, tokens, **options)


def test_vllm_s_candidate_sets_and_weights_do_not_touch_a_solution(tmp_path, monkeypatch):
    def make(folder, **options):
        return vllm_trainer(folder, monkeypatch, **options)

    truncated = {"top_k": 3, "candidates": True} if installed_trl() >= (1, 17) else {}
    assert_adds_the_gradient_of_the_unsolved(tmp_path, make=make, **truncated)
    trainer = taught(tmp_path, make=make, max_steps=3, beta=0.1, **truncated)
    assert logged(trainer, "guard/teaching/solutions") == [4] * 3
    assert len(logged(trainer, "reward")) == 2


def test_it_learns_what_it_could_not_find_with_few_samples_and_then_stops_teaching(tmp_path):
    def reward(completions, answer, **_):
        return [float(text == right) for text, right in zip(completions, answer, strict=True)]

    answers = ["j i h g f e", "e f g h i j", "a c e g i a"]
    dataset = Dataset.from_list(
        [
            {"prompt": "abc"[row % 3], "answer": answers[row % 3], "solution": "" if row % 10 else answers[row % 3]}
            for row in range(120)
        ]
    ).add_column("kind", ["task"] * 120)
    options = {"max_steps": 60, "learning_rate": 1e-2, "lr_scheduler_type": "linear", "refill_rounds": 0, "beta": 0.01}
    trainer = taught(tmp_path, dataset, reward_funcs=reward, task_column="kind", **options)
    sampled = {entry["step"]: entry["reward"] for entry in trainer.state.log_history if "reward" in entry}
    assert list(sampled)[:3] == [1, 6, 15] and list(sampled)[-10:] == list(range(51, 61))
    assert sampled[1] == 0 and sum(list(sampled.values())[-10:]) > 9
    assert sum(logged(trainer, "guard/teaching/solutions")[-10:]) == 0
    assert not problems(trainer)


def test_taught_text_is_not_the_model_s(tmp_path):
    trainer = taught(tmp_path, rows(kind=lambda row: "task"), max_steps=12, learning_rate=1e-5, task_column="kind")
    assert logged(trainer, "guard/teaching/solutions") == [4] * 12
    assert logged(trainer, "reward") == [0, 0, 0]  # The last step is always sampled.
    task = trainer.ledger["task"]
    assert (task.success_rate, task.solved_step, task.groups) == (0, None, 12)
    assert not logged(trainer, "guard/learning/evidence")
    assert SOLUTION not in trainer._logs["completion"] and trainer.learned.empty
    assert "path.none" in problems(trainer)
    assert "It taught 48 solutions." in str(trainer.verdict)


def test_a_task_within_reach_is_sampled_at_every_step_and_a_stuck_one_beside_it_is_taught(tmp_path):
    dataset = rows(kind=lambda row: ["half", "wrong"][row % 2])
    trainer = taught(tmp_path, dataset, reward_funcs=by_kind, max_steps=12, task_column="kind", shuffle_dataset=False)
    assert len(logged(trainer, "reward")) == 12
    assert trainer.ledger["wrong"].groups < 12
    assert min(logged(trainer, "guard/teaching/solutions")) >= 2


def test_between_batches_of_solutions_it_samples_the_real_task_and_no_stage(tmp_path):
    options = {"stage_func": lambda row: [{"level": 1}], "task_column": "kind", "max_steps": 8}
    trainer = taught(tmp_path, rows(kind=lambda row: "task"), **options)
    assert trainer.ledger["task"].status == "staged"
    assert logged(trainer, "guard/routing/stage_share") == [0, 0, 0]


def test_success_in_its_own_words_ends_the_batches_of_solutions(tmp_path):
    def reward(completions, trainer_state, **_):
        return [
            max(right, float(trainer_state.global_step >= 3 and row % 2))
            for row, right in enumerate(exact(completions))
        ]

    trainer = taught(tmp_path, reward_funcs=reward, max_steps=8)
    assert [entry["step"] for entry in trainer.state.log_history if "reward" in entry] == [1, 6, 7, 8]


def raises_on_the_solution(completions, **_):
    return [0 / (text != SOLUTION) for text in completions]


@pytest.mark.parametrize(
    ("solution", "options", "words"),
    [
        ("j i h", {}, "This one earned 0,"),
        (SOLUTION, {"max_completion_length": 6}, "longer than max_completion_length=6"),
        (SOLUTION, {"reward_funcs": raises_on_the_solution}, "made a reward raise «ZeroDivisionError"),
        ([{"role": "user", "content": "a"}], {}, "its first message is not the assistant's"),
    ],
)
def test_a_solution_that_fails_is_a_finding_and_is_not_taught(tmp_path, monkeypatch, solution, options, words):
    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")
    trainer = taught(tmp_path, rows(lambda row: solution), **options)
    assert words in str(finding(trainer, "reward.rejects_solution"))
    assert torch.equal(weights(trainer), start())
    assert len(logged(trainer, "reward")) == 3


def test_a_solution_that_goes_unscored_is_neither_taught_nor_blamed_nor_printed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trl"), "propagate", True)
    trainer = taught(tmp_path, reward_funcs=lambda completions, **_: [None if x else 0.0 for x in exact(completions)])
    assert logged(trainer, "guard/teaching/solutions") == [0, 0, 0]
    assert "reward.rejects_solution" not in problems(trainer) and SOLUTION not in caplog.text


def raises_and_quotes(completions, **_):
    return [float(text) if text == "a b" else float(text == SOLUTION) for text in completions]


@pytest.mark.parametrize("reward", [exact, raises_and_quotes])
def test_only_the_wrong_one_of_several_solutions_is_left_out(tmp_path, monkeypatch, reward):
    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")
    dataset = rows(lambda row: "a b" if row == 1 else SOLUTION)
    trainer = taught(tmp_path, dataset, reward_funcs=reward, save_strategy="steps", save_steps=1, **ONE_PLAIN_STEP)
    assert finding(trainer, "reward.rejects_solution").samples[0]["completion"] == "a b"
    assert "'a b'" not in (tmp_path / "run/checkpoint-1/guard_state.json").read_text()
    expected = gradient_of([[(dataset[row]["prompt"], False), (f"{SOLUTION} <eos>", True)] for row in (0, 2, 3)])
    torch.testing.assert_close(start() - weights(trainer), expected / 28, atol=1e-5, rtol=1e-3)
    found = finding(trainer, "reward.rejects_solution")
    assert found.summary.startswith("1 of 4 ") and found.samples[0]["completion"] == "a b"


def call(name):
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": {}}}]}


def reply(name):
    return {"role": "tool", "name": name, "content": "b b b"}


ANSWER = {"role": "assistant", "content": SOLUTION}
LONG, SHORT = (
    [call("look"), reply("look"), call("give_up"), reply("give_up"), ANSWER],
    [call("look"), reply("look"), ANSWER],
)


class Desk:
    def reset(self, **row):
        self.calls = 0
        return " i"

    def look(self) -> str:
        """Look something up."""
        self.calls += 1
        return "c d"

    def give_up(self) -> str:
        """Hand the task to a person."""
        return "j"


def looked_and_answered(completions, environments, **_):
    return [right * desk.calls for right, desk in zip(exact(completions), environments, strict=True)]


@pytest.mark.parametrize(
    ("options", "as_cell", "observation"),
    [
        ({"tools": [look, give_up]}, list, ""),
        ({"environment_factory": Desk, "reward_funcs": looked_and_answered}, json.dumps, "i"),
    ],
)
def test_an_agent_is_taught_its_own_turns_between_the_tools_real_replies(tmp_path, options, as_cell, observation):
    dataset = rows(lambda row: as_cell([SHORT, LONG][row % 2]), chat=True)
    trainer = taught(tmp_path, dataset, max_completion_length=24, **ONE_PLAIN_STEP | options)
    first = [("look <eos>", True), ("<tool> c d <agent>", False)]
    second = [("give_up <eos>", True), ("<tool> j <agent>", False)]
    sequences = [
        [(f"<user> {dataset[row]['prompt'][0]['content']} {observation} <agent>", False), *first, *second * (row % 2)]
        for row in range(4)
    ]
    expected = gradient_of([[*parts, (f"{SOLUTION} <eos>", True)] for parts in sequences])
    torch.testing.assert_close(start() - weights(trainer), expected / 40, atol=1e-5, rtol=1e-3)


def test_without_tools_the_solution_s_own_replies_are_kept_and_not_trained(tmp_path):
    def ends_right(completion_ids, **_):
        return [float(ids[-7:] == [*ids_of(SOLUTION), EOS]) for ids in completion_ids]

    dataset = rows(lambda row: SHORT, count=1, chat=True)
    dataset = Dataset.from_list(list(dataset) * 4)
    trainer = taught(tmp_path, dataset, reward_funcs=ends_right, max_completion_length=16, **ONE_PLAIN_STEP)
    parts = [("<user> a a <agent>", False), ("look <eos>", True), ("<tool> b b b <agent>", False)]
    expected = gradient_of([[*parts, (f"{SOLUTION} <eos>", True)]])
    torch.testing.assert_close(start() - weights(trainer), expected / 9, atol=1e-5, rtol=1e-3)


def test_a_template_that_drops_part_of_a_message_does_not_change_the_solution(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content.split('h')[-1]")
    trainer = make_trainer(tmp_path, processing_class=tokenizer)
    assert turns_of(trainer, rows(chat=True)[0], "solution") == [([], [*ids_of(SOLUTION), EOS])]


@pytest.mark.parametrize(("solution", "warns"), [("j", True), (" ".join("j" * 12), False)])
def test_bare_answers_are_warned_of_where_the_model_writes_at_length(tmp_path, solution, warns):
    def reward(completions, **_):
        return [float(text == solution) for text in completions]

    at_length = {"max_completion_length": 24, "generation_kwargs": {"min_new_tokens": 20}, "ratio_audit": False}
    trainer = taught(tmp_path, rows(lambda row: solution), reward_funcs=reward, max_steps=1, **at_length)
    assert ("routing.bare_solutions" in problems(trainer)) == warns


@pytest.mark.parametrize("streams", [False, True])
def test_a_resume_between_two_sampled_batches_goes_on_exactly(tmp_path, streams):
    dataset = rows().to_iterable_dataset() if streams else rows()
    options = {"max_steps": 7, "save_steps": 3, "reward_funcs": exact} | TEACHING
    options |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    whole = taught(tmp_path, dataset, save_strategy="steps", **options)
    resumed = make_trainer(tmp_path / "again", train_dataset=dataset, **options)
    resumed.train(tmp_path / "run/checkpoint-3")
    assert torch.equal(weights(resumed), weights(whole))
    assert len(logged(whole, "reward")) == 3
    assert SOLUTION not in (tmp_path / "run/checkpoint-3/guard_state.json").read_text()


def test_a_run_that_is_interrupted_while_it_teaches_is_saved_as_sound(tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        taught(tmp_path, max_steps=9, save_strategy="steps", save_steps=100, callbacks=[Interrupt()])
    assert load_guard_state(tmp_path / "run/interrupted-checkpoint-4")["is_sound"]


def test_a_stream_without_the_column_is_refused(tmp_path):
    dataset = Dataset.from_dict({"prompt": ["a"] * 4, "solutions": [SOLUTION] * 4}).to_iterable_dataset().map(dict)
    with pytest.raises(ValueError, match="Did you mean 'solutions'"):
        taught(tmp_path, dataset)
