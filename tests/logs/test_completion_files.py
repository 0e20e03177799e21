import contextlib
import io
import math

import pandas
import pytest

from tests.support.tiny import prompts, train
from trl_grpo_guard.runs.from_rollouts import read_completions
from trl_grpo_guard.runs.reading import read_log
from trl_grpo_guard.trainer.compat import installed_trl

COLUMNS = ["step", "group", "prompt", "completion", "reward", "advantage"]


def position(completions, log_extra, **kwargs):
    log_extra("seconds", [2.0] * len(completions))
    log_extra("verdict", ["good" if row % 2 else 1 for row in range(len(completions))])
    return [None if row == 7 else float(row % 4) for row in range(len(completions))]


def first(completions, **kwargs):
    return [None if row in (6, 7) else float(row % 4 == 0) for row in range(len(completions))]


def write_table(folder, prompt, advantage, **columns):
    path = folder / "completions/completions_00001.parquet"
    path.parent.mkdir()
    table = {"step": 1, "prompt": list(prompt), "completion": "c", **columns, "advantage": advantage}
    pandas.DataFrame(table).to_parquet(path)
    return path


def test_one_file_of_a_run_with_no_other_log_is_read_alone(tmp_path):
    path = write_table(tmp_path, "aabb", [0.5, -0.5, 0.5, -0.5], exact=[1.0, 0.0, 1.0, 0.0])
    pandas.read_parquet(path).assign(step=2).to_parquet(path.with_name("completions_00002.parquet"))
    log = read_log(path)
    assert [(row["step"], row["reward"]) for row in log.rows] == [(1, 0.5)]
    assert log.rollouts.equals(read_completions(path))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Step 2 ends in an evaluation of three groups of two."""
    if installed_trl() <= (1, 15):
        pytest.skip("this TRL cannot store mixed types or a tool call with no arguments")
    folder, console = tmp_path_factory.mktemp("stock"), io.StringIO()
    with contextlib.redirect_stdout(console), contextlib.redirect_stderr(console):
        train(
            folder,
            stock=True,
            log_completions=True,
            report_to="tensorboard",
            disable_tqdm=False,
            reward_funcs=[position, first],
            reward_weights=[1.0, 0.5],
            train_dataset=prompts(chat=True),
            eval_dataset=prompts(3, chat=True),
            eval_strategy="steps",
            eval_steps=2,
            num_generations_eval=2,
            per_device_eval_batch_size=2,
            save_strategy="steps",
        )
    (folder / "console.log").write_bytes(console.getvalue().encode())
    return folder / "run"


@pytest.mark.parametrize("part", [".", "runs", "../console.log"])
def test_every_log_of_a_real_run_says_the_same(run, part):
    log = read_log(run / part)
    assert [(row["step"], row["rewards/position/mean"]) for row in log.rows] == [
        (step, pytest.approx(1.4)) for step in (1, 2, 3)
    ]
    assert (log.rows[1]["eval_reward"], log.max_steps, log.finished, log.remarks) == (0.75, 3, True, [])


def test_a_real_run(run):
    frame = read_completions(run, {key for row in read_log(run).rows for key in row})
    assert list(frame) == [*COLUMNS, "rewards/position", "rewards/first", "seconds", "verdict"]
    assert frame["step"].tolist() == [1] * 16 + [2] * 16 + [3] * 16
    assert frame["group"][:16].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]
    assert frame["reward"][:8].tolist() == pytest.approx([0.5, 1, 2, 3, 0.5, 1, 2, math.nan], nan_ok=True)
    assert frame["verdict"][:2].tolist() == [1, "good"]
    assert frame["completion"].str.startswith("assistant: ").all()


def test_the_file_that_an_evaluation_overwrote(run):
    frame = read_completions(run / "completions/completions_00002.parquet")
    assert frame["group"].tolist() == [0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 4, 5, 5]
    assert sorted(frame["prompt"][-6::2]) == ["user: a a", "user: b j a", "user: c j j a"]


@pytest.mark.parametrize("prompt", ["aaaaaaaaaaaa", "aaaaaabbbccc", "aaaaaaaaabbb"])
def test_neighbouring_groups_with_one_prompt(tmp_path, prompt):
    write_table(tmp_path, prompt, [-1.0, 0, 1] * 4, score=[0.0, 1, 2] * 4)
    assert read_completions(tmp_path)["group"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("advantage", "reward"),
    [
        ([-1.0, -1, 3, -1], [0, 0, 1, 0]),
        ([0.0, 2, -2, 0], [0, 1, -1, 0]),
        ([0.0, 0, 0, 0], [0, 1, 1, 0]),
        ([1.0, 0, 0, -1], [0, 1, 1, 0]),
    ],
    ids=["weight of 0", "negative weight", "all tie", "no weights fit"],
)
def test_weights(tmp_path, advantage, reward):
    write_table(tmp_path, "aaaa", advantage, a=[0.0, 1, 0, 0], b=[0.0, 0, 1, 0])
    assert read_completions(tmp_path)["reward"].tolist() == reward


def test_without_a_log_the_rewards_are_the_first_float32_columns(tmp_path):
    write_table(tmp_path, "aa", [-1.0, 1], a=[0.0, math.inf], b=[0.0, 1], cost=[0.1, 0.2], group=[1.0, 2])
    frame = read_completions(tmp_path / "completions")
    assert list(frame) == [*COLUMNS, "rewards/a", "rewards/b", "cost", "extra/group"]
    assert frame["reward"].tolist() == [0, math.inf] and read_log(tmp_path).rows[0]["reward"] == 0


def test_completions_alone_are_a_run_whose_rows_are_their_means(tmp_path):
    path = write_table(tmp_path, "aa", [-1.0, 1], a=[0.0, 1])
    for given in (tmp_path, path.parent, path):
        log = read_log(given)
        assert log.folder == tmp_path
        assert log.rows == [{"step": 1, "reward": 0.5, "rewards/a": 0.5, "reward_std": pytest.approx(0.5**0.5)}]


def test_no_completions(tmp_path):
    frame = read_completions(tmp_path)
    assert (list(frame), len(frame)) == (COLUMNS, 0)


def test_bad_files_are_passed_over_in_a_folder_and_refused_by_name(tmp_path):
    good = write_table(tmp_path, "aa", [-1.0, 1], a=[0.0, 1])
    torn, unrelated = good.with_name("torn.parquet"), good.with_name("unrelated.parquet")
    torn.write_bytes(good.read_bytes()[:-30])
    pandas.DataFrame({"question": ["a"]}).to_parquet(unrelated)
    frame = read_completions(tmp_path)
    assert (len(frame), frame.attrs["damaged"]) == (2, ["completions/torn.parquet", "completions/unrelated.parquet"])
    for path in (torn, unrelated):
        with pytest.raises(ValueError, match="not one of TRL's completions files"):
            read_log(path)
    good.unlink()
    assert read_log(tmp_path).rows == []
