"""The audit of the rows."""

import csv
import json
import math
from pathlib import Path

import pandas
import pytest
import torch
from datasets import Dataset

from tests.support.quiz import Scripted, quiz, right_letter, scripted
from tests.support.samplers import vllm_trainer
from tests.support.tiny import early_letters, load_model, make_trainer, problems, prompts, train, weights
from trl_grpo_guard.report.audit import find_audit, read_audit, write_page

STATUS = {"easy": "too easy", "hard": "too hard", "mixed": "useful", "partial": "tied"}
ORDER = torch.randperm(80, generator=torch.Generator().manual_seed(42)).tolist()  # in which 80 rows are audited
LARGE_BATCHES = {"per_device_train_batch_size": 64}
pytestmark = [
    pytest.mark.filterwarnings("ignore:task_column will have no effect"),
    pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1),
]


def scaled(factor, offset=0.0):
    return lambda **columns: [factor * reward + offset for reward in right_letter(**columns)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_routing": True},
        {"reward_funcs": scaled(10, -3)},
        {"reward_funcs": [right_letter, lambda prompts, **_: [1.0] * len(prompts)]},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    ],
)
def test_each_row_gets_its_status(tmp_path, options):
    dataset = quiz(*STATUS, count=30)
    trainer = scripted(tmp_path, dataset, **options)
    rows = trainer.diagnose(rows="all").rows
    assert list(rows) == ["row", "pass_rate", "reward_mean", "reward_std", "truncated", "status"]
    assert rows["row"].tolist() == sorted(trainer.rollout_func.asked) == list(range(30))
    assert rows["status"].tolist() == [STATUS[kind] for kind in dataset["kind"]]
    assert rows["pass_rate"].tolist()[:4] == [1, 0, 0.5, 0]


def test_the_summary(tmp_path):
    dataset = quiz("easy", "hard", "mixed", "hard", chat=True, count=40, topic=lambda row: ["=1+1", "b"][row % 2])
    found = scripted(tmp_path, dataset, task_column="topic", max_steps=10).diagnose(rows=100)
    audit = found.audit
    assert found.healthy and found.rows.iloc[2].tolist() == [2, 0.5, 0.5, pytest.approx(3**-0.5), 0, "useful", "=1+1"]
    assert audit["shares"]["useful"] == pytest.approx(
        {"rows": 10, "share": 0.25, "low": 0.1419, "high": 0.4019}, abs=1e-4
    )
    assert [(task["task"], task["shares"]["too hard"]["share"]) for task in audit["tasks"]] == [("=1+1", 0), ("b", 1)]
    assert audit["waste"] == {
        "groups": 0.75,
        "tokens": 0.75,
        "planned_rollouts": 160,
        "wasted_rollouts": 120,
        "wasted_tokens": 240,
    }
    assert {"Routing", "Solutions"} <= {advice.partition(":")[0] for advice in audit["advice"]}
    for status, kind in (("too easy", "easy"), ("too hard", "hard"), ("useful", "mixed")):
        assert [dataset[example["row"]]["kind"] for example in audit["examples"][status]] == [kind] * 3
    assert "useful         10  25% (14-40%)" in str(found) and ">25% (14-40%)</td>" in found._repr_html_()
    with Path(audit["table_file"]).open() as file:
        assert [line["task"] for line in csv.DictReader(file)][:2] == ["'=1+1", "b"]
    useful = [json.loads(line) for line in Path(audit["useful_file"]).read_text().splitlines()]
    assert useful == [row for row in dataset if row["kind"] == "mixed"]


def test_a_sorted_dataset_is_sampled_fairly(tmp_path):
    dataset = quiz("", count=80, kind=lambda row: "mixed" if row < 40 else "hard")
    rows = scripted(tmp_path, dataset, shuffle_dataset=False).diagnose(rows=30).rows
    assert len(rows) == 30 and 8 < (rows["status"] == "useful").sum() < 22


def test_what_the_sample_missed_is_not_held_against_the_run(tmp_path):
    dataset = quiz("", count=80, kind=lambda row: "mixed" if row in ORDER[48:] else "hard")
    trainer = scripted(
        tmp_path, dataset.remove_columns("kind"), success_threshold=1, rollout_func=Scripted(dataset), **LARGE_BATCHES
    )
    assert problems(trainer.diagnose()) == {"signal.weak", "path.none"}
    assert trainer.diagnose(rows="all").healthy


def test_advice_on_the_cap_and_on_more_generations(tmp_path):
    def rare(completion_ids, **_):
        return [float(ids[0] == ids[-1]) for ids in completion_ids]

    audit = make_trainer(tmp_path, reward_funcs=rare, max_completion_length=3).diagnose(rows=32).audit
    assert {"A longer cap", "More generations"} <= {advice.partition(":")[0] for advice in audit["advice"]}
    assert audit["lengths"]["longest"] == audit["lengths"]["cap"] == 3


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_prompts_that_are_copies_too_long_or_hold_their_answer(tmp_path, architecture):
    texts = list(prompts(20)["prompt"])
    texts[5], texts[7], texts[9] = texts[2], "b " * 300, "c 4099 a"
    dataset = Dataset.from_dict({"prompt": texts, "answer": [f"So\n#### {4090 + row}" for row in range(20)]})
    found = make_trainer(tmp_path, model=load_model(architecture, num_hidden_layers=1), train_dataset=dataset).diagnose(
        "all", "answer"
    )
    said = found.audit["prompts"]
    assert [said[name]["rows"] for name in ("duplicates", "too_long", "hold_their_answer")] == [[5], [7], [9]]
    assert "prompt.too_long" in problems(found) and (architecture == "llama" or found.rows["status"][7] == "unscored")


def test_each_reward_s_share_of_the_advantage(tmp_path):
    def against(**columns):
        return [-reward for reward in right_letter(**columns)]

    def constant(prompts, **_):
        return [1.0] * len(prompts)

    options = {"reward_funcs": [right_letter, against, constant], "reward_weights": [3, 1, 5]}
    found = scripted(tmp_path, quiz("mixed", "rare"), **options).diagnose(rows=16)
    assert [reward["share"] for reward in found.audit["rewards"]] == pytest.approx([0.75, 0.25, 0])


@pytest.mark.parametrize(("late_score", "codes"), [(math.nan, ["reward.non_finite"]), (None, ["reward.partial_none"])])
def test_a_fault_in_one_late_rollout_is_found(tmp_path, late_score, codes):
    def fragile(id, **columns):
        scores = right_letter(**columns)
        if ORDER[-1] in id:
            scores[id.index(ORDER[-1])] = late_score
        return scores

    options = {"reward_funcs": [right_letter, fragile], "behavior_funcs": early_letters, **LARGE_BATCHES}
    found = scripted(tmp_path, quiz("mixed", count=80), **options).diagnose(rows="all")
    assert [each.code for each in found] == codes


@pytest.mark.parametrize(
    ("solution", "holds"),
    [
        ('{{"customer": "Ann Lee", "item": "a blue kettle", "date": "2025-04-{0}"}}', 0),
        ("The month is April.\nSo it is due at 10:{0}.", 0),
        ("2025-04-{0}", 0),
        ("The month is April.\nSo the day is {0}.", 8),
    ],
)
def test_a_part_of_a_date_is_not_its_answer(tmp_path, solution, holds):
    rows = [{"prompt": f"a {day} April 2025", "answer": solution.format(day)} for day in range(18, 26)]
    found = make_trainer(tmp_path, train_dataset=Dataset.from_list(rows), max_completion_length=1).diagnose(
        "all", "answer"
    )
    assert found.audit["prompts"]["hold_their_answer"]["count"] == holds


@pytest.mark.parametrize(
    ("pays", "codes"),
    [
        (lambda text: float("<anwser>" in text), {"reward.constant"}),
        (lambda text: float("<answer>" in text), set()),
        (lambda text: -float(len(text.split()) > 500), set()),
    ],
    ids=["a misspelt format", "a format that the solution has", "a penalty that never applies"],
)
def test_a_reward_that_no_rollout_and_no_solution_earns(tmp_path, pays, codes):
    def second(completions, **_):
        return list(map(pays, completions))

    def first(completions, answer, **_):
        return [
            float(text in (right, f"<answer>{right}</answer>")) for text, right in zip(completions, answer, strict=True)
        ]

    rows = quiz("mixed", solution=lambda row: f"<answer>{'bcdefgh'[row % 7]}</answer>")
    found = scripted(tmp_path, rows, reward_funcs=[first, second]).diagnose(solution_column="solution")
    assert problems(found) == codes


def test_one_late_row_shows_that_there_is_a_path_and_that_a_reward_is_not_constant(tmp_path):
    def hedges(completions, **_):
        return [0.1 * (place % 2) for place in range(len(completions))]

    dataset = quiz("", count=80, kind=lambda row: "easy" if row == ORDER[-1] else "hard")
    options = {"reward_funcs": [right_letter, hedges], "success_reward": "right_letter", **LARGE_BATCHES}
    trainer = scripted(tmp_path, dataset, **options)
    assert {"path.none", "reward.constant"} <= {each.code for each in trainer.diagnose()}
    assert not {"path.none", "reward.constant"} & {each.code for each in trainer.diagnose(rows="all")}


def test_a_stream_is_audited_to_its_end(tmp_path):
    dataset = quiz(*STATUS, count=22)
    found = scripted(tmp_path, dataset.to_iterable_dataset(), rollout_func=Scripted(dataset)).diagnose(rows="all")
    assert found.rows["status"].tolist() == [STATUS[kind] for kind in dataset["kind"]]
    useful = map(json.loads, Path(found.audit["useful_file"]).read_text().splitlines())
    assert [row["id"] for row in useful] == [2, 6, 10, 14, 18]


def test_an_interrupted_audit_stores_nothing_and_the_next_samples_the_same(tmp_path):
    calls = []

    def reward(**columns):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return early_letters(**columns)

    trainer = make_trainer(tmp_path, reward_funcs=reward, max_completion_length=2, per_device_train_batch_size=32)
    with pytest.raises(KeyboardInterrupt):
        trainer.diagnose(rows=16)
    assert not (tmp_path / "run/guard").exists()
    pandas.testing.assert_frame_equal(trainer.diagnose(rows=16).rows, trainer.diagnose(rows=16).rows)


def test_an_audit_is_left_out_of_an_upload_and_prints_no_text_by_itself(tmp_path, capfd):
    dataset = quiz("mixed", topic=lambda row: "Acme").map(lambda row: {"prompt": f"{row['prompt']} Zebedee"})
    found = scripted(tmp_path, dataset, task_column="topic", disable_tqdm=False).diagnose(rows=16)
    printed = "".join(capfd.readouterr())
    assert "Auditing" in printed and "Zebedee" not in printed and "Acme" not in printed
    assert "Zebedee" in Path(found.audit["useful_file"]).read_text()
    assert "guard/" in (tmp_path / "run/.gitignore").read_text().splitlines()


def test_an_audit_replaces_nothing_and_outlives_a_folder_that_cannot_be_written(tmp_path):
    trainer = scripted(tmp_path, quiz("mixed"))
    first, second = (trainer.diagnose(rows=rows).audit["useful_file"] for rows in (4, 8))
    assert [len(Path(path).read_text().splitlines()) for path in (first, second)] == [4, 8]
    trainer = scripted(tmp_path / "blocked", quiz("mixed"))
    (tmp_path / "blocked/run/guard").write_text("mine")
    found = trainer.diagnose(rows=8)
    assert problems(found) == {"guard.write_failed"} and len(found.rows) == 8


def test_rows_that_json_cannot_hold_are_written_as_parquet(tmp_path):
    dataset = quiz("mixed", "hard", count=8, blob=lambda row: bytes([row, 255]))
    path = scripted(tmp_path, dataset).diagnose(rows=8).audit["useful_file"]
    assert pandas.read_parquet(path)["blob"].tolist() == dataset["blob"][::2]


def test_an_environment_with_no_dataset(tmp_path):
    class Riddle:
        def reset(self, **_):
            return "a b"

    trainer = make_trainer(tmp_path, environment_factory=Riddle, train_dataset=None)
    audit = trainer.diagnose(rows=6).audit
    assert (audit["rows"], audit["useful_file"], audit["prompts"]["duplicates"]["count"]) == (6, None, 0)
    with pytest.raises(ValueError, match="give a number"):
        trainer.diagnose(rows="all")


def test_with_vllm(tmp_path, monkeypatch):
    found = vllm_trainer(tmp_path, monkeypatch, sampling={"temperature": 0.5}).diagnose(rows=22)
    assert "ratio.temperature" in problems(found) and len(found.rows) == 22


def test_training_after_an_audit_is_the_same(tmp_path):
    options = {"beta": 0.1, "train_dataset": quiz("mixed"), "max_steps": 2}
    expected = weights(train(tmp_path, stock=True, **options))
    trainer = make_trainer(tmp_path, share_prefixes=True, **options)
    trainer.diagnose(rows=22, solution_column="answer")
    trainer.train()
    assert torch.equal(weights(trainer), expected) and (tmp_path / "run/guard/audits/1/rows.csv").exists()


@pytest.mark.parametrize("run", ["second-release/guarded", "third-release/sliced"])
def test_an_audit_of_an_earlier_release_opens(tmp_path, run):
    folder = find_audit(Path(__file__).parents[1] / "fixtures" / run)
    stored = json.loads((folder / "audit.json").read_text())
    found = read_audit(folder)
    assert [each.code for each in found] == [each["code"] for each in stored["findings"]]
    assert (found.healthy, found.audit) == (stored["healthy"], stored["audit"])
    assert str(found).startswith(f"Audit of {stored['audit']['rows']} ")
    assert "No signal: " in write_page(found, tmp_path).read_text()
