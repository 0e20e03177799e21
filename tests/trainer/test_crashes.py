"""An exception ends the run: it propagates, the run's files say so, and sound weights are saved."""

import math

import pytest
import torch
from transformers import TrainerCallback

from tests.reporting.test_report import Page
from tests.support.tiny import early_letters, finding, make_trainer, prompts, train, weights
from trl_grpo_guard import GuardCallback, read_run
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.monitor import storage

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1, share_prefixes=False)


class Accident(TrainerCallback):
    """Raises once, at `event`, when two steps are done. The event may also be "reward"."""

    def __init__(self, event, error=None, first=lambda: None, after=2):
        self.error, self._first, self._after = error or RuntimeError("a private prompt"), first, after
        self._event, self._has_happened = event, False
        setattr(self, event, lambda args, state, control, **_: self._strike(state))

    def options(self):
        def judge(trainer_state, **kwargs):
            if self._event == "reward":
                self._strike(trainer_state)
            return early_letters(**kwargs)

        return {"reward_funcs": judge, "callbacks": [self], "max_steps": 3}

    def _strike(self, state):
        if state.global_step == self._after and not self._has_happened:
            self._has_happened = True
            self._first()
            raise self.error


def crash(tmp_path, accident, **options):
    trainer = make_trainer(tmp_path, **accident.options() | options)
    with pytest.raises(type(accident.error)) as caught:
        trainer.train()
    assert caught.value is accident.error
    assert storage.read_json(tmp_path / "run/guard" / storage.SNAPSHOT_FILE)["state"] == "crashed"
    return trainer


def checkpoints(tmp_path):
    return sorted(path.name for path in (tmp_path / "run").glob("*checkpoint-*"))


@pytest.mark.parametrize("error", [RuntimeError("a private prompt"), SystemExit(3)], ids=repr)
def test_the_verdict_the_page_and_the_command_say_so(tmp_path, capsys, error):
    trainer, name = crash(tmp_path, Accident("reward", error)), type(error).__name__
    for verdict in (trainer.verdict, read_run(tmp_path / "run").verdict):
        assert verdict.status == "error" and name in str(verdict) and "Healthy" not in str(verdict)
    found = finding(trainer, "guard.crashed")
    assert found.step == 3 and "checkpoint-2" in found.fix
    assert "a private prompt" not in str(found.without_text().to_dict())
    page = Page(tmp_path / "run")
    assert "Crashed at step 3" in page.verdict and name in page.verdict
    capsys.readouterr()
    main(["report", str(tmp_path / "run")])
    assert f"crashed with {name}" in capsys.readouterr().out


def test_ctrl_c_is_no_fault(tmp_path):
    trainer = crash(tmp_path, Accident("reward", KeyboardInterrupt()))
    for verdict in (trainer.verdict, read_run(tmp_path / "run").verdict):
        assert verdict.status == "not checked" and verdict.headline.startswith("interrupted after step 2; no problem")
    assert "checkpoint-2" in finding(trainer, "guard.crashed").fix
    assert "Crashed" not in Page(tmp_path / "run").verdict


SHAPES = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 8, "beta": 0.1},
    "evaluating": {"eval_dataset": prompts(4), "eval_strategy": "steps", "eval_steps": 2},
}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The last weights, by shape."""
    folder = tmp_path_factory.mktemp("whole")
    return {shape: weights(train(folder / shape, **options)) for shape, options in SHAPES.items()}


@pytest.mark.parametrize(
    "event, shape",
    [
        ("reward", "accumulating"),
        ("on_pre_optimizer_step", "evaluating"),
        *((event, "plain") for event in ("on_step_begin", "on_step_end", "on_log")),
        ("on_substep_end", "accumulating"),
    ],
)
def test_a_resume_from_the_saved_checkpoint_equals_an_undisturbed_run(tmp_path, undisturbed, event, shape):
    crashed = crash(tmp_path, Accident(event), **SHAPES[shape])
    assert checkpoints(tmp_path) == ["interrupted-checkpoint-2"]
    for trainer in (make_trainer(tmp_path, **SHAPES[shape]), crashed):
        trainer.train(True)
        assert torch.equal(weights(trainer), undisturbed[shape])
        assert "guard.crashed" not in {
            found.code for found in (*trainer.findings, *read_run(tmp_path / "run").findings)
        }
    assert "Finished at step 3" in Page(tmp_path / "run").verdict


def test_a_routed_run_resumes(tmp_path):
    trainer = crash(tmp_path, Accident("reward"), group_routing=True, share_prefixes=True)
    assert trainer.train(True).global_step == 3


def test_the_same_trainer_starts_anew_without_the_crashed_steps_batch(tmp_path):
    trainer = crash(tmp_path, Accident("on_substep_end"), **SHAPES["accumulating"])
    assert not trainer.is_in_train
    assert trainer.train().global_step == 3
    assert read_run(tmp_path / "run").rollouts.step.unique().tolist() == [1, 2, 3]
    assert "guard.crashed" not in {found.code for found in trainer.findings}


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    accident = Accident("on_step_begin", first=lambda: trainer.model.lm_head.weight.data.fill_(math.nan), after=3)
    trainer = make_trainer(tmp_path, save_strategy="steps", save_steps=2, **accident.options() | {"max_steps": 4})
    with pytest.raises(RuntimeError):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-2"] and "checkpoint-2" in finding(trainer, "guard.crashed").fix


@pytest.mark.parametrize("accident", [("on_optimizer_step", 2), ("reward", 0)], ids=str)
def test_nothing_is_saved_in_the_middle_of_an_update_or_before_the_first(tmp_path, accident):
    trainer = crash(tmp_path, Accident(accident[0], after=accident[1]))
    assert checkpoints(tmp_path) == [] and "no checkpoint" in finding(trainer, "guard.crashed").fix


@pytest.mark.parametrize("second", [OSError("no space"), KeyboardInterrupt()], ids=repr)
def test_a_save_that_fails_too_hides_nothing(tmp_path, monkeypatch, second):
    def fail(*args, **kwargs):
        raise second

    monkeypatch.setattr("transformers.Trainer.save_model", fail)
    assert "no checkpoint" in finding(crash(tmp_path, Accident("reward")), "guard.crashed").fix


@pytest.mark.parametrize("max_rollbacks", [0, 1], ids=["rotating", "sparing one"])
def test_a_checkpoint_whose_upload_fails_is_the_one_to_resume(tmp_path, max_rollbacks):
    def upload(folder):
        raise ConnectionError

    trainer = make_trainer(tmp_path, save_strategy="steps", save_steps=1, max_steps=2, max_rollbacks=max_rollbacks)
    trainer.args.push_to_hub = True
    trainer.init_hf_repo, trainer._push_from_checkpoint = lambda: None, upload
    with pytest.raises(ConnectionError):
        trainer.train()
    assert "checkpoint-1" in finding(trainer, "guard.crashed").fix


def test_a_listener_that_keeps_raising_hides_nothing(tmp_path):
    class Broken(TrainerCallback):
        def on_finding(self, *args, finding, **kwargs):
            if finding.code == "guard.crashed":
                raise ValueError("also broken")

    accident = Accident("reward")
    crash(tmp_path, accident, callbacks=[Broken()])


@pytest.mark.parametrize("trains", [True, False])
def test_a_callback_watches_by_itself_after_following_a_trainer_that_never_finished(tmp_path, trains):
    callback = GuardCallback()
    if trains:
        args = crash(tmp_path, Accident("reward"), callbacks=[callback], plain_config=True).args
    else:
        make_trainer(tmp_path, callbacks=[callback])
    stock = make_trainer(tmp_path, stock=True, callbacks=[callback])
    if trains:
        stock.args = args
    stock.train()
    assert "guard.crashed" not in {found.code for found in callback.findings}
    assert "Finished" in Page(tmp_path / "run").verdict
