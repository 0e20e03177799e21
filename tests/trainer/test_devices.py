"""The core cases on emulated accelerators. `make test-gpu` runs them on a real one."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support import devices
from tests.support.core_cases import CORE_CASES, assert_found
from tests.support.devices import FIRST, SECOND, FakeDevices
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import make_trainer, prompts
from tests.support.vllm_cases import sent

pytestmark = pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)


class Spread(TrainerCallback):
    """Only once training begins, as the trainer first moves a model that has no device map."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        devices.spread_over_both(model)


def train_on_devices(trainer, monkeypatch, both=False):
    with FakeDevices():
        devices.move_to_first(trainer, monkeypatch)
        if both:
            trainer.callback_handler.callbacks.insert(0, Spread())
        trainer.train()
    return trainer


@pytest.mark.parametrize(
    "mistake", [lambda a, b: a + b, lambda a, b: a[b], lambda a, b: a.numpy(), lambda a, b: torch.cat([a, b.cpu()])]
)
def test_the_emulation_refuses_what_cuda_refuses(mistake):
    with FakeDevices(), pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.arange(3, device=FIRST), torch.arange(3).to(SECOND))


@pytest.mark.parametrize("name", CORE_CASES)
def test_a_core_case_on_one_device_or_on_a_model_that_spans_two(tmp_path, monkeypatch, name):
    build, expected = CORE_CASES[name]
    spans_two = name in ("healthy", "a temperature", "a NaN")
    assert_found(train_on_devices(build(tmp_path), monkeypatch, both=spans_two), expected)


def test_vllms_settings_on_a_device(tmp_path, monkeypatch):
    settings = {"min_tokens": 2, "logit_bias": {9: 1.0}, "allowed_token_ids": list(range(1, 16)), "top_p": 0.9}
    trainer = vllm_trainer(tmp_path, monkeypatch, max_steps=1, **sent(presence_penalty=1.0, **settings))
    assert_found(train_on_devices(trainer, monkeypatch), {"ratio.logits_processor", "ratio.truncated_sampling"})


class Held(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.before = devices.bytes_on_devices()

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.within_a_step = devices.bytes_on_devices() - self.before

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.between_steps = devices.bytes_on_devices() - self.before


def test_the_guard_keeps_no_batch_on_the_device(tmp_path, monkeypatch):
    def held(**options):
        monkeypatch.setattr("trl_grpo_guard.trainer.gradients._MOST", 64)  # It does keep a sample of the weights.
        long_prompts = prompts().map(lambda row: {"prompt": row["prompt"] + " a" * 200})
        options |= {"rollout_func": Rollout(top_k=5), "train_dataset": long_prompts, "callbacks": [note := Held()]}
        train_on_devices(make_trainer(tmp_path, max_steps=2, optim="sgd", **options), monkeypatch)
        monkeypatch.undo()
        return note

    stock, guarded = held(stock=True), held()
    assert stock.between_steps > 16 * 200 * 8 * 2
    assert guarded.between_steps < 1.1 * stock.between_steps
    assert guarded.within_a_step < 1.1 * stock.within_a_step
