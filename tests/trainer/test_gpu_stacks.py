"""What goes wrong on GPUs, as far as a CPU can show it. `deepspeed_faults.py` and `tests/cuda` have the rest."""

import json
import math
import re

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback
from trl.models import unwrap_model_for_generation

from tests.support.collapse import Accidents, rollbacks
from tests.support.processes import launch
from tests.support.records import facts, full, judge, said
from tests.support.samplers import Rollout, vllm_trainer
from tests.support.tiny import (
    CHECKPOINTING,
    finding,
    load_model,
    logged,
    make_trainer,
    model_folder,
    problems,
    prompts,
    train,
)
from tests.support.vllm_cases import BY_TOKEN, CUT, TEMPERATURE, assert_says, sent
from trl_grpo_guard.monitor.records import Update
from trl_grpo_guard.trainer.compat import installed_trl
from trl_grpo_guard.trainer.scoring import retained

pytestmark = [pytest.mark.xdist_group("processes"), pytest.mark.tiny(max_completion_length=3, num_hidden_layers=1)]
IN_BF16 = {"beta": 0.1, "bf16": True, "max_steps": 1, "max_completion_length": 8}


def lora():
    return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def test_the_ranks_of_one_vllm_engine_share_every_seed_and_others_share_none(tmp_path):
    launch("tests.trainer.vllm_group_ranks", tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first[0] == second[0] and len(set(first[0])) >= 5  # the doctor's, training's, a rollback's, two shadows'
    assert all(one != other for one, other in zip(first[1], second[1], strict=True))


@pytest.mark.parametrize(
    ("pattern", "is_found"), [("111110" * 4, True), ("10" * 12, True), ("0" * 9 + "1" + "0" * 14, False)]
)
def test_updates_that_the_engine_skips_are_counted(pattern, is_found):
    run = facts()
    steps = [full(run, step, update=Update(overflowed=mark == "1")) for step, mark in enumerate(pattern, 1)]
    watch = judge(run, steps)
    assert ("update.non_finite" in said(watch)) == ("update.non_finite" in watch.judge(True).headline) == is_found


@pytest.mark.parametrize(("overflows", "codes"), [(range(5), set()), (range(2, 7), {"update.non_finite"})])
def test_an_fp16_scaler_may_take_its_first_steps_to_find_a_scale(tmp_path, monkeypatch, overflows, codes):
    trainer = make_trainer(tmp_path, max_steps=7, share_prefixes=False)
    monkeypatch.setattr(type(trainer.accelerator), "mixed_precision", "fp16")
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.model.lm_head.weight.register_hook(
        lambda grad: grad * math.inf if trainer.state.global_step in overflows else grad
    )
    trainer.train()
    assert problems(trainer) == codes


def test_activation_checkpointing_outlasts_an_error_in_the_shadow_evaluation(tmp_path, monkeypatch):
    """With rollout code or a sharded model, the error goes through TRL's own context for generating."""
    monkeypatch.delenv("TRL_GRPO_GUARD_STRICT")

    def roll_out(prompts, trainer):
        with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator):
            if not trainer.model.training:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return Rollout()(prompts, trainer)

    shadow = {"shadow_dataset": prompts(40).select(range(32, 40)), CHECKPOINTING: True}
    trainer = train(tmp_path, rollout_func=roll_out, max_steps=2, **shadow)
    assert problems(trainer) == {"guard.internal_error"}
    assert trainer.model.model.layers[0].gradient_checkpointing


@pytest.mark.parametrize("tokens", [8, 4096])
@pytest.mark.parametrize(
    ("drift", "answer", "expected"),
    [
        (0, 0.9, 1),
        (-0.003, 0.9, 1),
        (0.003, 0.9, 1),
        (0, 0.009, 0.01),
        (0, 0.45, 0.5),
        (0.003, 0.09, 0.1),
        (-1, 0.9, 0),
    ],
)
def test_a_lost_answer_shows_in_a_completion_of_any_length(tokens, drift, answer, expected):
    before = torch.full((1, tokens), math.log(0.9))
    now = before + drift
    now[0, -1] = math.log(answer)
    assert retained(before, now, torch.ones(1, tokens, dtype=torch.bool)).item() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [1.0, 1.03])
def test_in_bf16_a_reference_that_is_slightly_off_is_named_and_the_run_goes_on(tmp_path, dtype, factor):
    trainer = make_trainer(tmp_path, model=model_folder(), model_init_kwargs={"dtype": dtype}, **IN_BF16)
    trainer.ref_model.lm_head.weight.data.mul_(factor)
    trainer.train()
    assert problems(trainer) == (set() if factor == 1 else {"reference.mismatch"})
    assert factor == 1 or 0.01 < finding(trainer, "reference.mismatch").evidence["gap"] < 0.06


def test_a_reference_that_only_rounds_in_another_way_passes(tmp_path):
    assert not problems(train(tmp_path, model=load_model(dtype=torch.bfloat16), **IN_BF16))


def test_an_adapter_on_an_fp8_checkpoint_is_the_model_that_was_trained(tmp_path):
    """Without the kernels, transformers multiplies the weights by their scales as it loads them."""
    model = load_model()
    model.save_pretrained(tmp_path / "fp8")
    stored = load_file(tmp_path / "fp8/model.safetensors")
    stored |= {name: (weight * 100).to(torch.float8_e4m3fn) for name, weight in stored.items() if "_proj" in name}
    save_file(stored, tmp_path / "fp8/model.safetensors")
    model.name_or_path = str(tmp_path / "fp8")
    assert not problems(train(tmp_path, model=model, peft_config=lora(), max_steps=1))


@pytest.mark.skipif(installed_trl() < (1, 17), reason="TRL takes candidate sets from 1.17 on")
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_large_candidate_sets_are_kept_for_a_few_rows_and_experiments_still_run(tmp_path, monkeypatch, temperature):
    monkeypatch.setattr("trl_grpo_guard.trainer.loss._MOST_CANDIDATES", 100)
    monkeypatch.setattr("trl_grpo_guard.trainer.scoring._MOST_KEPT_CANDIDATES", 100)
    on_the_host, recalled = [], []

    class Count(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            parked = trainer._session.observer.tally.latest_fresh
            on_the_host.append(sum(rows is not None for rows in parked["guard_candidates"]))
            assert "sampling_mask" not in parked

    options = {"per_device_train_batch_size": 32, "max_steps": 2, "learning_rate": 1e-6, "callbacks": [Count()]}
    options |= {"max_completion_length": 8}
    options |= {"top_k": 15, "candidates": True, "sampling": {"temperature": temperature}} | BY_TOKEN
    trainer = vllm_trainer(tmp_path, monkeypatch, checks=lambda record: recalled.append(record.recall(1)), **options)
    trainer.train()
    assert_says(trainer, {} if temperature == 1 else {TEMPERATURE: "temperature 0.6 but"})
    assert on_the_host == [8, 8] and recalled == pytest.approx([1, 1], abs=0.01)
    assert not any("sampling_mask" in kept.rows for kept in trainer._session.observer.recall._kept)


def test_the_advice_on_a_rounded_adapter_works_under_qlora(tmp_path):
    def build():
        model = load_model()
        model.is_loaded_in_4bit = True  # by which TRL casts the adapter
        config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return make_trainer(tmp_path, model=model, peft_config=config, bf16=True, learning_rate=1e-6, max_steps=2)

    cast = build()
    cast.train()
    trainer = build()
    exec(re.search("`(.*)`", finding(cast, "update.no_effect").fix)[1], {"trainer": trainer})
    trainer.train()
    assert not problems(trainer) and min(logged(trainer, "guard/update/changed_share")) > 0.9


def test_numpys_numbers_are_settings_like_any_other(tmp_path, monkeypatch):
    trainer = vllm_trainer(tmp_path, monkeypatch, max_steps=1, **sent(temperature=0.7, top_k=5))
    trainer.vllm_generation.generation_kwargs = {"temperature": np.float64(0.7), "top_k": np.int64(5)}
    trainer.train()
    assert_says(trainer, {TEMPERATURE: "temperature=0.7", CUT: "top_k=5"})


def test_a_rollback_loads_into_the_buffers_of_a_paged_optimizer(tmp_path):
    """bitsandbytes pages only on a GPU. It marks such a buffer as here."""
    saved = []

    class Page(TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **_):
            buffer = optimizer.state[model.lm_head.weight]["exp_avg"]
            if not saved:
                buffer.is_paged = True
                saved.extend([buffer, buffer.clone()])

        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if saved:
                assert optimizer.state[model.lm_head.weight]["exp_avg"] is saved[0] and torch.equal(*saved)

    ruin = Accidents(2, action=lambda model, _: model.lm_head.weight.data.fill_(math.nan))
    options = {"max_steps": 2, "max_rollbacks": 1, "save_strategy": "steps", "save_steps": 1}
    assert len(rollbacks(train(tmp_path, callbacks=[Page(), ruin], **options))) == 1
