"""Two gloo ranks with a stand-in for colocated vLLM, for `test_gpu_stacks.py`. Each writes the seeds that it got."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from tests.support.collapse import Accidents, rollbacks
from tests.support.processes import load_onto_numbered_cpus
from tests.support.samplers import vllm_trainer
from tests.support.tiny import early_letters, model_folder, prompts


def seeds_of(engine_ranks):
    seeds = []

    def reward(completion_ids, **_):
        seeds.append(torch.initial_seed())
        return early_letters(completion_ids)

    trainer = vllm_trainer(
        Path(sys.argv[1], str(engine_ranks)),
        pytest.MonkeyPatch(),
        vllm_tensor_parallel_size=engine_ranks,
        reward_funcs=reward,
        model=model_folder(num_hidden_layers=1),
        max_completion_length=2,
        ddp_backend="gloo",
        shadow_dataset=prompts(40).select(range(32, 40)),
        callbacks=[Accidents(2, action=lambda model, _: model.lm_head.weight.data.fill_(torch.nan))],
        **{"max_steps": 2, "max_rollbacks": 1, "save_strategy": "steps", "save_steps": 1},
    )
    torch.manual_seed(trainer.accelerator.process_index // engine_ranks)  # as the real engine does
    trainer.diagnose()
    trainer.train()
    assert len(rollbacks(trainer)) == 1
    return seeds


if __name__ == "__main__":
    model_folder(num_hidden_layers=1)  # Once there is a process group, only rank 0 would save it.
    load_onto_numbered_cpus()
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps([seeds_of(2), seeds_of(1)]))
