import json

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from trl_grpo_guard import GuardedGRPOConfig
from trl_grpo_guard.cli.launch import plan_launch
from trl_grpo_guard.monitor.errors import InputError


@pytest.mark.parametrize(
    ("given", "plan"),
    [
        ({}, None),
        ({"nproc_per_node": "2", "standalone": "true"}, "torchrun --nproc-per-node 2 --standalone"),
        ({"master_port": "29501", "standalone": "false"}, "torchrun --master-port 29501 --nproc-per-node 1"),
        ({"num_processes": "2"}, "torchrun --nproc-per-node 2"),
        ({"mixed_precision": "no"}, "accelerate --mixed_precision no"),
    ],
)
def test_the_arguments_choose_the_launcher(given, plan):
    assert plan_launch(given, use_cpu=True) == (plan and plan.split())


def test_trl_s_accelerate_configs_are_found_by_name():
    launcher, flag, path = plan_launch({"accelerate_config": "zero2"}, use_cpu=False)
    assert (launcher, flag) == ("accelerate", "--config_file")
    assert load_config_from_file(path).deepspeed_config["zero_stage"] == 2


def test_a_rank_never_launches_again(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert plan_launch({"nproc_per_node": "2"}, use_cpu=True) is None


def test_two_launchers_are_refused():
    with pytest.raises(InputError, match="nnodes is for torchrun, and mixed_precision is for"):
        plan_launch({"nnodes": "2", "mixed_precision": "no"}, use_cpu=True)


def test_the_shipped_launch_configs_load(recipes):
    folder = recipes / "launch"
    assert load_config_from_file(str(folder / "ddp.yaml")).distributed_type == "MULTI_GPU"
    args = GuardedGRPOConfig(use_cpu=True, fsdp=True, fsdp_config=str(folder / "fsdp2.json"))
    assert args.fsdp_plugin_args["fsdp_version"] == 2
    for stage in (2, 3):
        assert json.loads((folder / f"deepspeed_zero{stage}.json").read_text())["zero_optimization"]["stage"] == stage
