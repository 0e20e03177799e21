import math

import pytest
from transformers import PrinterCallback

from trl_grpo_guard.monitor.errors import InputError


def test_arguments_nest(arguments_of):
    text = """
tools:
  - call: user_code.echo
    rate: 1e-6
    code: 007
    name: math.sqrt
    nested: [{import: math.sqrt}, {deeper: {call: builtins.dict, flag: yes}}]
"""
    (tool,) = arguments_of(text)["tools"]
    nested = [math.sqrt, {"deeper": {"flag": True}}]
    assert tool() == {"rate": 1e-6, "code": "007", "name": "math.sqrt", "nested": nested}


def test_a_path_may_name_a_method_or_a_module_with_a_dash(arguments_of, tmp_path):
    (tmp_path / "my-tools.py").write_text("def look_up(): return 7")
    method, function = arguments_of("tools: [user_code.Shop.reset, my-tools.look_up]")["tools"]
    assert (method.__qualname__, function()) == ("Shop.reset", 7)


def test_guardrails_wrap_a_reward_named_by_its_path(arguments_of):
    flag = "{call: trl_grpo_guard.rewards.clamp_reward, reward_func: user_code.digit_share, high: '0.5'}"
    (reward,) = arguments_of("", "--reward_funcs", flag)["reward_funcs"]
    assert reward.__name__ == "digit_share"
    assert reward(completions=["1", "1234"], answer=None) == [0.25, 0.5]


def test_short_names_and_a_reward_model_come_in_trl_s_order(arguments_of):
    text = "reward_model_name_or_path: a/judge\nreward_funcs: [think_format_reward, get_soft_overlong_punishment]"
    model, think, overlong = arguments_of(text)["reward_funcs"]
    assert (model, think.__name__) == ("a/judge", "think_format_reward")
    assert overlong(completion_ids=[[0] * 1152]) == [-0.5]


def test_an_environment_gets_arguments_and_needs_no_dataset(arguments_of):
    built = arguments_of("environment_factory: {partial: user_code.Shop, stock: 3}", without=["dataset_factory"])
    assert built["environment_factory"]().stock == 3
    assert "train_dataset" not in built


def test_named_environments_need_their_column(arguments_of):
    with pytest.raises(InputError, match="no column 'environment'"):
        arguments_of("environment_factory: {shop: user_code.Shop}")


def test_a_class_of_callback_is_instantiated(arguments_of):
    (callback,) = arguments_of("callbacks: transformers.PrinterCallback")["callbacks"]
    assert isinstance(callback, PrinterCallback)


def test_lora_settings_reach_peft(arguments_of):
    config = arguments_of("use_peft: true\nlora_r: 2\nlora_target_modules: [q_proj, v_proj]")["peft_config"]
    assert (config.r, config.target_modules) == (2, {"q_proj", "v_proj"})


def test_a_judge_is_made_resilient_inside_a_guardrail(arguments_of):
    text = """
reward_funcs:
  - call: trl_grpo_guard.rewards.clamp_reward
    reward_func: {call: trl_grpo_guard.rewards.resilient, reward_func: user_code.failing, timeout: 1e2, retries: 0}
"""
    (reward,) = arguments_of(text)["reward_funcs"]
    assert reward.__name__ == "failing"
    assert reward(completions=["1", "2"]) == [None, None]
