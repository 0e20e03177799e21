"""What `tests/trainer/test_gpu_stacks.py` has to stand in for, on a GPU."""

import math

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from tests.support.collapse import Accidents, rollbacks
from tests.support.tiny import finding, make_trainer, model_folder, problems, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


@pytest.mark.parametrize("factor", [1.0, 1.03])
def test_equal_kernels_show_a_reference_that_is_slightly_off(tmp_path, factor):
    trainer = make_trainer(tmp_path, use_cpu=False, beta=0.1, bf16=True, max_steps=1)
    trainer.ref_model.lm_head.weight.data.mul_(factor)
    trainer.train()
    assert problems(trainer) == (set() if factor == 1 else {"reference.mismatch"})


@pytest.mark.parametrize("factor", [1.0, math.inf])
def test_updates_that_the_fp16_scaler_skips(tmp_path, factor):
    trainer = make_trainer(tmp_path, use_cpu=False, fp16=True, max_steps=20)
    trainer.model.lm_head.weight.register_hook(lambda grad: grad * factor)
    trainer.train()
    assert ("update.non_finite" in problems(trainer)) == (factor != 1)


def test_the_advice_under_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    adapter = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "peft_config": adapter}
    trainer = train(tmp_path, use_cpu=False, bf16=True, learning_rate=1e-6, **options)
    assert problems(trainer) == {"update.no_effect"} and "p.data.float()" in finding(trainer, "update.no_effect").fix


def test_a_rollback_keeps_paged_adam_paged(tmp_path):
    manager = pytest.importorskip("bitsandbytes").functional.GlobalPageManager.get_instance()
    before = len(manager.paged_tensors)
    ruin = Accidents(2, action=lambda model, _: model.lm_head.weight.data.fill_(math.nan))
    options = {"max_rollbacks": 1, "save_strategy": "steps", "save_steps": 1, "callbacks": [ruin]}
    large = model_folder(intermediate_size=4096)  # Only tensors of 100,000 weights are paged.
    trainer = train(tmp_path, use_cpu=False, model=large, optim="paged_adamw_32bit", **options)
    in_use = {id(value) for state in trainer.optimizer.state.values() for value in state.values()}
    buffers = manager.paged_tensors[before:]
    assert len(rollbacks(trainer)) == 1 and buffers and all(id(buffer) in in_use for buffer in buffers)
