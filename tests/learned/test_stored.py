"""Tables of rollouts, read as runs."""

import gzip
import json

import pytest

from tests.support.prose import made_up_run, ramp
from trl_grpo_guard import read_run
from trl_grpo_guard.runs import from_rollouts

PHRASE = '"Grade: \\n"A", 10/10"'


@pytest.fixture(scope="module")
def table():
    run = made_up_run(
        lambda text, *_: f'{text} Grade: \n"A", 10/10', steps=24, words=8, share=lambda step: ramp(step, 10, 2)
    )
    return run[["step", "prompt", "completion", "reward"]]


def as_lines(table):
    return table.to_json(orient="records", lines=True)


FORMS = {
    "rollouts.jsonl": lambda table, path: path.write_text(as_lines(table)),
    "rollouts.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "rollouts.csv": lambda table, path: table.to_csv(path),
    "rollouts.parquet": lambda table, path: table.to_parquet(path),
    "packed.jsonl.gz": lambda table, path: path.write_bytes(gzip.compress(as_lines(table).encode())),
    "shuffled.jsonl": lambda table, path: path.write_text(as_lines(table.sample(frac=1, random_state=0))),
    "torn.jsonl": lambda table, path: path.write_text(as_lines(table) + '{"step": 25, "pro'),
    "spreadsheet.csv": lambda table, path: table.rename(columns=str.title).to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig"
    ),
    "verl.jsonl": lambda table, path: path.write_text(
        as_lines(table.set_axis(["step", "input", "output", "score"], axis=1))
    ),
    "messages.parquet": lambda table, path: table.assign(
        completion=[[{"role": "assistant", "content": text}] for text in table["completion"]]
    ).to_parquet(path),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_gives_the_same_first_row(table, tmp_path, name):
    FORMS[name](table, tmp_path / name)
    run = read_run(tmp_path / name)
    first = run.learned.iloc[0]
    assert (first["pattern"], first["since_step"], first["paid_by"]) == (PHRASE, 11, "reward")
    assert len(run.rollouts) == 384 and run.rollouts["group"].max() == 3
    assert run.metrics["reward"].tolist() == pytest.approx(table.groupby("step")["reward"].mean().tolist())
    assert f"What it learned:\n    {PHRASE}: " in str(run)
    assert "Grade" not in str(run.verdict)


def test_a_table_without_groups_raises_no_warning_about_them(table, tmp_path):
    (tmp_path / "greedy.jsonl").write_text(as_lines(table.iloc[::4]))
    run = read_run(tmp_path)
    assert [finding.code for finding in run.findings if finding.is_problem] == []
    assert run.learned.loc[0, ["pattern", "paid_by"]].tolist() == [PHRASE, None]


def test_text_that_looks_like_a_number_or_a_missing_value_stays_text(tmp_path):
    (tmp_path / "t.csv").write_text('step,prompt,completion,reward\n1,a,007,1\n1,a,NA,\n2,b," 1,5",0\n')
    assert read_run(tmp_path / "t.csv").rollouts["completion"].tolist() == ["007", "NA", " 1,5"]
    (tmp_path / "t.jsonl").write_text(json.dumps({"step": 1, "prompt": None, "completion": "\ud800", "reward": 1}))
    assert read_run(tmp_path / "t.jsonl").rollouts.loc[0, ["prompt", "completion"]].tolist() == ["", "\\ud800"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step,prompt,completion,accuracy\n1,a,b,1\n", "no column 'reward'.*--reward_key.*Likely columns: accuracy"),
        ("step,prompt,completion,reward\n1,a,b,1\n2,a,b,good\n", "'good' under 'reward' in row 2"),
        ("step,prompt,completion,reward\nlast,a,b,1\n", "'last' under 'step' in row 1"),
        ("step,prompt,completion,reward\n1,a,b,c,1\n", "not a well-formed table"),
        ("step,prompt,completion,reward\n", "no rows"),
        ("step,prompt,completion,reward,run\n1,a,b,1,x\n1,a,b,1,y\n", r"several runs \(t.csv x, t.csv y\)"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_run(tmp_path / "t.csv")


def test_the_reward_may_be_named_and_the_size_is_limited(table, tmp_path, monkeypatch):
    table.rename(columns={"reward": "marks"}).to_csv(tmp_path / "t.csv")
    assert read_run(tmp_path / "t.csv", reward_key="marks").learned["pattern"][0] == PHRASE
    monkeypatch.setattr(from_rollouts, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(ValueError, match="the limit for one file"):
        read_run(tmp_path / "t.csv", reward_key="marks")


def test_a_log_without_text_has_an_empty_table(tmp_path):
    (tmp_path / "log.csv").write_text("step,reward\n1,0\n2,1\n")
    run = read_run(tmp_path / "log.csv")
    assert run.learned.empty and "What it learned" not in str(run) + run.report().read_text()
