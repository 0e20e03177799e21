import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import processes
from trl_grpo_guard.cli.launch import launch, plan_launch
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.monitor.storage import append_line, read_lines

pytestmark = pytest.mark.xdist_group("processes")
DDP_CONFIG = Path(__file__).parents[2] / "recipes/launch/ddp.yaml"
WRONG_TEMPERATURE = "generation_kwargs: {temperature: 0.3}"
LIGHT_COMMAND = """
import sys
from trl_grpo_guard.cli.main import main
main([])
assert "numpy" not in sys.modules
assert main(["report", "out"]) == 0
assert not {"torch", "trl", "transformers"} & sys.modules.keys()
"""


def logged_steps():
    return [line["step"] for line in read_lines(Path("out/guard/metrics.jsonl")) if "loss" in line]


def test_train_changes_the_weights_and_says_where_the_results_are(write_recipe, capsys):
    recipe = write_recipe("report_to: wandb\nenv: {WANDB_PROJECT: from-the-recipe}")
    assert main(["train", "--config", str(recipe), "--max_steps", "3"]) == 0
    before, after = load_file("out/initial_model/model.safetensors"), load_file("out/model.safetensors")
    assert any(not before[name].equal(after[name]) for name in before)
    assert logged_steps() == [1, 2, 3]
    results = capsys.readouterr().out.partition("Training finished at step 3.")[2]
    assert "grpo-guard report out" in results
    (run_file,) = Path(results.partition("W&B")[2].strip()).glob("*.wandb")
    assert b"from-the-recipe" in run_file.read_bytes()


@pytest.mark.parametrize("resume", ["true", "out/checkpoint-2"])
def test_a_lora_run_resumes_on_the_model_that_it_started_with(write_recipe, capsys, resume):
    command = ["train", "--config", str(write_recipe("use_peft: true\nlora_dropout: 0\nsave_steps: 2"))]
    assert main(command) == 0
    capsys.readouterr()
    assert main([*command, "--max_steps", "3", "--resume_from_checkpoint", resume]) == 0
    assert capsys.readouterr().out.count("A reward that prints.") == 1
    assert logged_steps() == [1, 2, 3]
    assert Path("out/initial_model/builds.txt").read_text() == "built\n"
    assert Path("out/adapter_model.safetensors").is_file()


def test_a_stopped_run_fails_and_keeps_its_checkpoint(write_recipe, capsys):
    recipe = write_recipe(f"{WRONG_TEMPERATURE}\nstop_on: ratio.temperature\nmax_steps: 5")
    assert main(["train", "--config", str(recipe)]) == 1
    assert "The guard stopped the run at step 1: ratio.temperature" in capsys.readouterr().out
    assert Path("out/checkpoint-1").is_dir()
    assert not Path("out/model.safetensors").exists()


def test_fail_on_fails_a_run_that_trained_to_its_end(write_recipe, capsys):
    assert main(["train", "--config", str(write_recipe(WRONG_TEMPERATURE)), "--fail_on", "ratio.temperature"]) == 1
    assert "failed on ratio.temperature" in capsys.readouterr().err
    assert Path("out/model.safetensors").exists()


def test_helpers_that_take_functions_work_from_a_recipe(write_recipe):
    text = """
group_routing: true
stage_func: {call: trl_grpo_guard.hint_stages, column: answer, fractions: [0.5]}
step_reward_funcs: {call: trl_grpo_guard.steps_by_delimiter, score_step: user_code.step_length, delimiter: "+"}
shadow_dataset: test
"""
    assert main(["train", "--config", str(write_recipe(text))]) == 0
    assert any("guard/shadow/score" in line for line in read_lines(Path("out/guard/metrics.jsonl")))


def test_a_bug_in_the_user_s_code_keeps_its_traceback(write_recipe):
    with pytest.raises(ValueError, match="a bug in the user's reward"):
        main(["train", "--config", str(write_recipe("reward_funcs: user_code.failing"))])


def test_a_folder_with_no_model_is_named(write_recipe, capsys):
    Path("empty").mkdir()
    assert main(["train", "--config", str(write_recipe()), "--model_name_or_path", "empty"]) == 2
    assert "empty (model_name_or_path)" in capsys.readouterr().err


def test_a_system_prompt_needs_a_chat_template(write_recipe, capsys):
    assert main(["train", "--config", str(write_recipe("system_prompt: Add."))]) == 2
    assert "chat template" in capsys.readouterr().err


def test_doctor_passes_a_healthy_recipe_and_writes_nothing(write_recipe, capsys):
    assert main(["doctor", "--config", str(write_recipe("report_to: wandb"))]) == 0
    assert "Guard verdict" in capsys.readouterr().out
    assert sorted(path.name for path in Path().iterdir()) == ["recipe.yaml"]


def test_doctor_s_json_is_all_of_stdout(write_recipe, capfd):
    assert main(["doctor", "--json", "--config", str(write_recipe(WRONG_TEMPERATURE))]) == 1
    out, err = capfd.readouterr()
    result = json.loads(out)
    assert (result["format_version"], result["healthy"]) == (1, False)
    assert "ratio.temperature" in [finding["code"] for finding in result["findings"]]
    assert result["verdict"]["links"]
    assert "A reward that prints." in err


@pytest.fixture
def signal_handlers_restored():
    """A launcher installs its own."""
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    yield
    for number, handler in before.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


@pytest.mark.usefixtures("signal_handlers_restored")
def test_two_ranks_of_torchrun_share_one_built_model_and_report_a_stop_once(write_recipe, capfd):
    recipe = write_recipe(f"{WRONG_TEMPERATURE}\nstop_on: ratio.temperature\nstandalone: true")
    code = main(["train", "--config", str(recipe), "--nproc_per_node", "2"])
    out, err = capfd.readouterr()
    assert code == 1, err
    assert out.count("The guard stopped the run at step 1") == 1, err
    assert "Traceback" not in err
    assert Path("out/initial_model/builds.txt").read_text() == "built\n"
    assert Path("out/checkpoint-1/rng_state_1.pth").is_file()


@pytest.mark.usefixtures("signal_handlers_restored")
def test_two_ranks_of_accelerate_report_a_mistake_once_with_its_exit_code(capfd):
    code = launch(plan_launch({"accelerate_config": str(DDP_CONFIG)}, use_cpu=True), ["train", "--config", "no.yaml"])
    err = capfd.readouterr().err
    assert code == 2, err
    assert err.count("no.yaml: no such file") == 1
    assert "Traceback" not in err


def test_a_mistake_that_the_first_rank_finds_ends_every_rank(write_recipe):
    out = processes.launch(
        "tests.cli.two_ranks", "train", "--config", write_recipe("task_column: kind").resolve(), ranks=2
    )
    assert out.count("there is no column 'kind'") == out.count("exit code 2") == 2


def test_help_and_report_import_neither_torch_nor_trl():
    Path("out/guard").mkdir(parents=True)
    append_line(Path("out/guard/metrics.jsonl"), {"step": 1, "reward": 0.5})
    done = subprocess.run([sys.executable, "-c", LIGHT_COMMAND], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "usage: grpo-guard" in done.stdout
    assert Path("out/guard/report.html").is_file()


def test_a_dry_run_of_the_dashboard_prints_its_panels(capsys):
    assert main(["dashboard", "--project", "sums", "--entity", "team", "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert "team/sums" in out
    assert "train/guard/ratio/sampler_gap" in out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["train"], "give a recipe"),
        (["train", "recipe.yaml"], "Write --config FILE"),
        (["report", "absent"], "absent"),
        (["report", "--fail_on", "error", "a"], "give a run first: grpo-guard report PATH [--fail_on"),
        (["report", "a", "--c"], "unknown argument '--c'"),
        (["report", "a", "--fail_on", "progress.colapse"], "Did you mean 'progress.collapse'?"),
        (["train", "--max_steps", "1", "--fail_on", "eror"], "Did you mean 'error'?"),
        (["demo", "--steps", "0"], "--steps: expected a number above 0"),
        (["train", "--config", "\x1b[2J.yaml"], "\\x1b[2J.yaml: no such file"),
    ],
)
def test_a_wrong_command_line_gets_one_message(capsys, argv, message):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_listing_ends_quietly_when_its_reader_leaves():
    command = [sys.executable, "-m", "trl_grpo_guard.cli", "dashboard", "--project", "sums", "--dry-run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "BrokenPipeError" not in process.stderr.read()
    assert process.returncode == 0
