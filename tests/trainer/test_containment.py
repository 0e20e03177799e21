"""Each part of the guard that runs while it watches is made to raise in turn. The run must end as stock TRL's does."""

import gc
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from types import FunctionType

import pytest
import torch
from transformers import TrainerCallback

import trl_grpo_guard
from tests.support.faults import nan_gradient
from tests.support.routing import Script, kinds
from tests.support.tiny import logged, make_trainer, problems, train, weights
from trl_grpo_guard import GuardCallback, read_run
from trl_grpo_guard.monitor.monitor import Monitor

pytestmark = pytest.mark.tiny(max_completion_length=2, num_hidden_layers=1)
PACKAGE = Path(trl_grpo_guard.__file__).parent
RUN = {"max_steps": 2, "beta": 0.1, "top_p": 0.9, "save_strategy": "steps", "save_steps": 2}
RUN |= {"per_device_train_batch_size": 8}
# These hand the step from TRL to the parts, or record the error. Nothing is left to catch one of theirs.
THE_NET = {
    *(f"trainer/{name}" for name in ("trainer", "compat", "saving", "resuming", "session", "callback", "hangs")),
    *("trainer/distributed", "monitor/errors", "monitor/findings", "monitor/storage", "monitor/checklist"),
    *("monitor/monitor", "monitor/text", "monitor/catalogue"),
}
# The model's passes go through these. `test_prefixes.py` makes the trial and a later pass raise.
THE_NET |= {f"trainer/{name}" for name in ("prefixes", "shared_model", "prefix_tree", "prefix_proof")}
# These only judge and report the steps, so they need no trial of shared prefixes.
AFTER_THE_STEP = ("checks/", "learned/", "stats/", "monitor/", "report/", "deciding")
NET_FUNCTIONS = (
    "Trace.",
    "ShapedLoss.",
    "Recorder.__call__",
    "RewardCalls.",
    "Publisher.",
    "RunFolder.",
    "RunCheckpoints.path_at",
    "reshapes_kl",
    "validated",
    "is_async",
    "_without_partial",
)


class FromTheStart(TrainerCallback):
    def __init__(self, action):
        self._action = action

    def on_train_begin(self, *args, **kwargs):
        self._action()


def build(folder, adapter, action, **options):
    if adapter == "callback":
        guard = GuardCallback()
        return make_trainer(folder, stock=True, callbacks=[FromTheStart(action), guard], **RUN), guard
    trainer = make_trainer(folder, callbacks=[FromTheStart(action)], **RUN | options)
    return trainer, trainer


def functions_that_run(folder, adapter):
    """By module. Those that a function makes anew at each call are left out."""
    called, by_module = set(), defaultdict(list)
    try:
        build(folder, adapter, lambda: sys.setprofile(lambda frame, *_: called.add(frame.f_code)))[0].train()
    finally:
        sys.setprofile(None)
    gc.unfreeze()
    functions = [each for each in gc.get_objects() if type(each) is FunctionType and each.__code__ in called]
    gc.freeze()
    for function in functions:
        path = Path(function.__code__.co_filename)
        if path.is_relative_to(PACKAGE) and not function.__closure__ and "<" not in function.__qualname__:
            if function.__qualname__.startswith(NET_FUNCTIONS):
                continue
            by_module[path.relative_to(PACKAGE).with_suffix("").as_posix()].append(function)
    return by_module


def broken(*args, **kwargs):
    raise ZeroDivisionError("planted")


def outcome_with_broken(part, functions, folder, adapter, expected):
    def break_them():
        for function in functions:
            patch.setattr(function, "__code__", broken.__code__)

    with pytest.MonkeyPatch.context() as patch:
        trainer, guard = build(folder, adapter, break_them, share_prefixes=not part.startswith(AFTER_THE_STEP))
        try:
            trainer.train()
        except ZeroDivisionError as error:
            return f"raised through {[frame.name for frame in traceback.extract_tb(error.__traceback__)[-4:]]}"
    if not (torch.equal(weights(trainer), expected) and (folder / "run/checkpoint-2/optimizer.pt").is_file()):
        return "changed the run"
    said = any(found.code == "guard.internal_error" and "ZeroDivision" in found.summary for found in guard.findings)
    return "contained" if said else "went unsaid"


@pytest.fixture(autouse=True)
def as_users_run_it(monkeypatch):
    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")


@pytest.mark.parametrize("adapter", ["subclass", "callback"])
def test_whichever_part_raises_the_run_ends_as_stock_does_and_says_so(tmp_path, adapter):
    expected = weights(train(tmp_path / "stock", stock=True, **RUN))
    modules = functions_that_run(tmp_path / "whole", adapter)
    modules["deciding"] = [Monitor._decide]  # The rest of its module is the net.
    assert {"monitor/publisher", "report/files", "checks/progress"} <= modules.keys()
    assert adapter == "callback" or {"trainer/observer", "trainer/sampler"} <= modules.keys()
    # All checks run in one loop, and three of them stand for the rest.
    checks = {name for name in modules if name.startswith("checks/")}
    parts = (modules.keys() - THE_NET - checks) | {"checks/progress", "checks/measurements", "checks/sampler"}
    if adapter == "callback":  # It reaches these only through the monitor and the publisher, as the subclass does.
        parts = {part for part in parts if not part.startswith(("stats/", "learned/"))}
    outcomes = {
        part: outcome_with_broken(part, modules[part], tmp_path / part, adapter, expected) for part in sorted(parts)
    }
    assert {part: outcome for part, outcome in outcomes.items() if outcome != "contained"} == {}


def breaking_at(step, monkeypatch, target):
    class Break(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step + 1 == step:
                monkeypatch.setattr(target, broken)

    return [Break()]


def test_after_the_observer_fails_the_logs_are_still_judged_and_nothing_else_is_called_ok(tmp_path, monkeypatch):
    def alarm(record):
        return trl_grpo_guard.Finding("mine.alarm", "error", record.step, "Alarm.") if record.step == 4 else None

    callbacks = breaking_at(2, monkeypatch, "trl_grpo_guard.trainer.loss.StepTally.add_loss")
    options = {"stop_on": "error", "max_steps": 9, "max_completion_length": 8, "share_prefixes": True}
    trainer = train(tmp_path, callbacks=callbacks, checks=alarm, **options)
    assert [(found.code, found.step) for found in trainer.findings] == [
        ("guard.internal_error", 2),
        ("mine.alarm", 4),
        ("guard.stopped", 4),
    ]
    assert trainer.state.global_step == 4 and (tmp_path / "run/checkpoint-4").is_dir()
    assert {link.name: link.status for link in trainer.verdict.links}["sampler"] == "not checked"
    (remark,) = trainer.verdict.remarks
    assert "refixes" in remark and "A step's time" not in remark
    assert "guard.internal_error" in problems(read_run(tmp_path / "run"))


def test_routing_goes_on_when_the_watching_beside_it_fails(tmp_path, monkeypatch):
    options = {
        "train_dataset": kinds("right", "mixed"),
        "reward_funcs": Script(),
        "group_routing": True,
        "max_steps": 3,
    }
    whole = train(tmp_path, **options)
    callbacks = breaking_at(2, monkeypatch, "trl_grpo_guard.trainer.observer.rollout_metrics")
    trainer = train(tmp_path, callbacks=callbacks, **options | {"reward_funcs": Script()})
    assert problems(trainer) - problems(whole) == {"guard.internal_error"}
    assert torch.equal(weights(trainer), weights(whole))


def test_a_report_that_fails_leaves_the_rest_of_the_guard_at_work(tmp_path, monkeypatch):
    monkeypatch.setattr("trl_grpo_guard.report.files.RunFiles.add_rollouts", broken)
    trainer = make_trainer(tmp_path)
    nan_gradient(2)(trainer)
    trainer.train()
    assert logged(trainer, "guard/update/skipped") == [0, 1, 0]
    assert problems(read_run(tmp_path / "run")) == {"guard.internal_error", "update.non_finite"}


@pytest.mark.parametrize("place", ["reward", "on_finding"])
def test_an_error_of_the_user_s_still_ends_the_run(tmp_path, place):
    listener = type("Listener", (TrainerCallback,), {"on_finding": broken})()
    options = {"reward_funcs": broken} if place == "reward" else {"callbacks": [listener], "top_p": 0.8}
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, **options)
