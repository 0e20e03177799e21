"""`read_run` and `grpo-guard report`: a stored run through the same checks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import wandb

from tests.logs.stock_run import train_into_every_form
from tests.logs.wandb_server import serving, stored_on_server
from tests.reporting.offline_wandb import private_wandb
from tests.reporting.stored_runs import make_finding, make_snapshot, store_rollouts, store_run
from tests.support.faults import constant
from tests.support.outcomes import LEARNING, from_step
from tests.support.records import ramp, sampled
from tests.support.tiny import early_letters, finding, problems, train
from trl_grpo_guard import Finding, read_run
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.monitor import storage

pytestmark = pytest.mark.tiny(share_prefixes=False)
FIRST_RELEASE = Path(__file__).parents[1] / "fixtures/format-1/guard"
FORMS = ("trainer_state.json", "console.txt", "rows.jsonl", "rows.csv", "runs", "completions", "wandb")


def one_easy_prompt(prompts, completion_ids, **_):
    """At a low learning rate its group is the only one that ties, whatever the seed."""
    scores = early_letters(completion_ids)
    return [1.0 if prompt == "a a" else score for prompt, score in zip(prompts, scores, strict=True)]


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    """One collapse under stock TRL, in every form that it can be left in."""
    root = tmp_path_factory.mktemp("stock")
    options = {"reward_funcs": from_step(21, constant(0.0), one_easy_prompt), "learning_rate": 1e-3, "max_steps": 32}
    trainer = train_into_every_form(root, LEARNING | options)
    (root / "run/rows.jsonl").write_text("\n".join(map(json.dumps, trainer.state.log_history)))
    frame = read_run(root / "run").metrics
    frame.add_prefix("train/").rename(columns={"train/step": "train/global_step"}).to_csv(root / "run/rows.csv")
    return root / "run"


def rows_of(chances):
    return [{"step": step, "loss": 0.0, **row} for step, row in enumerate(sampled(chances), 1)]


def state_file(folder, rows, **state):
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows, **state}))
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_a_collapse_is_named_from_each_form_alone(tmp_path, stock_run, form):
    source = stock_run / form
    (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / form)
    run = read_run(tmp_path if source.is_dir() else tmp_path / form)
    collapse = finding(run, "progress.collapse")
    assert collapse.evidence["since_step"] == 21 and collapse.step in (27, 28)  # Processors round differently.
    assert run.verdict.headline.startswith("fix progress.collapse first.")
    assert len(run.rollouts) == (32 * 32 if form in ("completions", "wandb") else 0)
    assert "<title>Failing" in run.report().read_text()


def test_a_run_has_one_verdict_in_its_state_its_wandb_folder_and_on_a_server(tmp_path, stock_run):
    (folder,) = (stock_run / "wandb").iterdir()
    state, local = read_run(stock_run / "trainer_state.json"), read_run(folder)
    with serving(tmp_path, {"abc": stored_on_server(folder)}) as server:
        served = read_run("team/desk/abc")
    assert state.verdict == local.verdict == served.verdict and state.verdict.status == "error"
    assert [(f.code, f.step) for f in state.findings] == [(f.code, f.step) for f in served.findings]
    assert served.rollouts.completion.tolist() == state.rollouts.completion.tolist()
    assert not [query for query in server.queries if "mutation" in query]


def test_a_whole_folder_gives_metrics_rollouts_and_samples(stock_run):
    run = read_run(stock_run)
    assert run.metrics.step.tolist() == list(range(1, 33))
    assert run.rollouts.groupby("step").reward.mean().tolist() == pytest.approx(run.metrics.reward.tolist(), abs=1e-6)
    assert finding(run, "signal.weak").step <= 30 and finding(run, "progress.collapse").evidence["samples"]


def test_a_guarded_folder_gives_what_the_trainer_had(tmp_path):
    trainer = train(tmp_path, top_p=0.8)
    run = read_run(tmp_path / "run")
    assert (run.findings, run.verdict) == (trainer.findings, trainer.verdict)
    assert "ratio.truncated_sampling" in run._repr_html_()


def test_a_guarded_wandb_folder_gives_the_guards_findings_and_checkpoint(tmp_path):
    with private_wandb(tmp_path / "home", WANDB_MODE="offline"):
        trainer = train(tmp_path, top_p=0.8, report_to="wandb", max_steps=2, save_strategy="steps", save_steps=2)
        folder = Path(wandb.run.dir).parent
        wandb.finish()
    run = read_run(folder)
    assert [(f.code, f.step, f.fix) for f in run.findings] == [(f.code, f.step, f.fix) for f in trainer.findings]
    assert (run.verdict.headline, run.verdict.links) == (trainer.verdict.headline, trainer.verdict.links)
    assert run.best_checkpoint == trainer.best_checkpoint == tmp_path / "run/checkpoint-2"
    assert read_run(tmp_path / "run").best_checkpoint == trainer.best_checkpoint
    shutil.rmtree(trainer.best_checkpoint)
    assert read_run(tmp_path / "run").best_checkpoint is trainer.best_checkpoint is None


def test_old_key_names_are_read_and_given_their_present_names(tmp_path):
    rows = [
        {"step": n, "completion_length": 256.0, "rewards/right": 0.0, "reward": 0.0, "reward_std": 0.0}
        for n in range(1, 31)
    ]
    run = read_run(state_file(tmp_path, rows))
    assert problems(run) == {"completion.truncated", "signal.weak"}
    assert {"completions/mean_length", "rewards/right/mean"} < set(run.metrics)


@pytest.mark.parametrize(("planned", "start"), [(100, "Healthy"), (500, "learning so far")])
def test_a_run_that_did_not_reach_its_end_is_not_healthy(tmp_path, planned, start):
    run = read_run(state_file(tmp_path, rows_of(ramp(0.2, 0.8, 100)), global_step=100, max_steps=planned))
    assert run.verdict.headline.startswith(start)
    assert ("<title>Healthy" in run.report().read_text()) == (start == "Healthy")


def test_a_run_of_the_first_release_keeps_its_findings_and_gains_those_on_outcomes(tmp_path):
    shutil.copytree(FIRST_RELEASE, tmp_path / "guard")
    stored = [Finding(**line) for line in storage.read_lines(FIRST_RELEASE / "findings.jsonl")]
    assert read_run(tmp_path).findings == stored
    storage.write_lines(tmp_path / "guard/metrics.jsonl", rows_of([0.7] * 50 + [0.0] * 10))
    run = read_run(tmp_path)
    assert run.findings[: len(stored)] == stored
    assert problems(run) == {"ratio.truncated_sampling", "progress.collapse"}
    assert {link.name: link.status for link in run.verdict.links}["reference"] == "ok"


def test_the_mix_of_rows_under_routing_is_no_collapse(tmp_path):
    rows = [row | {"guard/tasks/mastered": row["step"]} for row in rows_of([0.7] * 50 + [0.1] * 50)]
    assert not problems(read_run(state_file(tmp_path, rows)))


@pytest.mark.parametrize(
    "row", [{"loss": 2.1, "mean_token_accuracy": 0.5}, {"loss": 0.6, "rewards/chosen": 0.1, "rewards/rejected": -1}]
)
def test_a_log_that_is_not_of_an_rl_run_is_refused(tmp_path, capsys, row):
    assert main(["report", str(state_file(tmp_path, [row | {"step": 1}]))]) == 2
    assert "is not the log of an RL run" in capsys.readouterr().err
    assert not (tmp_path / "guard").exists()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e308, 1e308, 0, -5])
def test_any_number_under_any_key_is_judged_without_an_error(tmp_path, value):
    keys = [
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "completions/mean_length",
        "completions/clipped_ratio",
        "entropy",
    ]
    keys += ["kl", "grad_norm", "learning_rate", "eval_reward", "tools/call_frequency", "tools/failure_frequency"]
    for key in keys:
        rows = [dict.fromkeys(keys, 0.5) | row for row in rows_of([0.7] * 30 + [0.0] * 20)]
        odd = [row | {key: value} if row["step"] % 10 < 4 else row for row in rows]
        assert "guard.internal_error" not in problems(read_run(state_file(tmp_path, odd)))


def test_the_command_prints_the_verdict_or_json_and_imports_no_training_library(tmp_path, capsys):
    state_file(tmp_path, rows_of([0.7] * 50 + [0.0] * 10))
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "[error] progress.collapse at step" in printed and "Guard verdict at step 60" in printed
    script = (
        "import sys; from trl_grpo_guard.cli.main import main; main(sys.argv[1:]); assert not {'torch', 'trl', "
        "'transformers', 'wandb'} & set(sys.modules)"
    )
    collapse = make_finding("progress.collapse", "error", 21)
    store_rollouts(store_run(tmp_path, make_snapshot(state="running"), [collapse]), [1])
    result = json.loads(subprocess.check_output([sys.executable, "-c", script, "report", tmp_path, "--json"]))
    assert (result["healthy"], result["findings"][0]["code"]) == (False, "progress.collapse")
    assert result["report"] == str(tmp_path / "guard/report.html")
