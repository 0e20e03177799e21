import dataclasses

import pytest
from trl import GRPOConfig
from trl.scripts.grpo import make_parser

from trl_grpo_guard.cli.main import main
from trl_grpo_guard.cli.messages import Mistakes
from trl_grpo_guard.cli.recipe import _INSTEAD, _RENAMED, RecipeArguments, load_recipe, recipe_keys

FOR_TRL = """
env: {SOME_VARIABLE: 3}
model_name_or_path: an-org/a-model
use_peft: true
lora_target_modules: all-linear
datasets:
  - {path: an-org/a-dataset, split: "train[:10]", columns: [prompt]}
test_split_size: 0.1
reward_funcs: [think_format_reward, get_soft_overlong_punishment]
reward_weights: [1, 0.5]
output_dir: out
learning_rate: 1e-5
scale_rewards: false
lr_scheduler_type: cosine
generation_kwargs: {min_new_tokens: 2}
report_to: none
use_cpu: true
bf16: false
nproc_per_node: 2
"""


def test_a_file_for_trl_means_what_it_means_to_trl(tmp_path, load):
    path = tmp_path / "trl.yaml"
    path.write_text(FOR_TRL)
    flags = ["--num_generations", "4", "--no_shuffle_dataset", "--log_completions", "--top_p=0.5", "--min_p", "None"]
    script, config, model, mixture, launcher = make_parser().parse_args_and_config(
        ["--config", str(path), *flags], return_remaining_strings=True
    )
    recipe = load(path, flags)
    assert GRPOConfig(**recipe.config).to_dict() == config.to_dict()
    assert (recipe.model, recipe.mixture) == (model, mixture)
    assert all(getattr(recipe.arguments, name) == value for name, value in dataclasses.asdict(script).items())
    assert (recipe.launcher, launcher) == ({"nproc_per_node": "2"}, ["--nproc_per_node", "2"])
    assert {action.dest for action in make_parser()._actions} - {"help"} <= recipe_keys().keys()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("eval_strategy: no", "no"),
        ("run_name: 007", "007"),
        ("run_name: 1.10", "1.10"),
        ("run_name: none", "none"),
        ("learning_rate: 1e-6", 1e-6),
        ("max_grad_norm: .inf", float("inf")),
        ("vllm_structured_outputs_regex: '[0-9]'", "[0-9]"),
        ("max_steps: 1e3", 1000),
        ("max_steps: '4'", 4),
        ("temperature: 2", 2.0),
        ("reward_weights: [1e-6]", [1e-6]),
        ("lr_scheduler_kwargs: {min_lr: 1e-6}", {"min_lr": 1e-6}),
        ("""generation_kwargs: '{"top_k": 5}'""", {"top_k": 5}),
        ("stop_on: error", ["error"]),
        ("scale_rewards: none", "none"),
        ("sampler_correction: none", None),
        ("report_to:", "none"),
        ("report_to: [wandb]", ["wandb"]),
        ("pad_to_multiple_of: 8", 8),
        ("resume_from_checkpoint: true", True),
        ("resume_from_checkpoint: out/checkpoint-1", "out/checkpoint-1"),
        ("group_routing: Yes", True),
    ],
)
def test_a_value_is_read_as_its_key_declares(write_recipe, load, line, expected):
    value = load(write_recipe(line)).config[line.partition(":")[0]]
    assert (value, type(value)) == (expected, type(expected))


def test_every_key_has_a_type_that_can_be_read():
    mistakes = Mistakes()
    load_recipe(None, {name: [[1]] for name in recipe_keys()}, [], mistakes)
    accepted = {name for name in recipe_keys() if f": {name}: Input should be" not in "".join(mistakes.messages)}
    assert accepted == {name for name, hint in RecipeArguments.__annotations__.items() if "Reference" in str(hint)}


def test_flags_win_and_replace_the_other_sources(write_recipe, load):
    flags = ["--max_steps", "-1", "--stop_on", "error", "kl.spike"]
    flags += ["--model_name_or_path", "a/b", "--dataset_name", "a.csv"]
    recipe = load(write_recipe(), [*flags, "--generation_kwargs", '{"min_p": 1e-2}'])
    assert (recipe.config["max_steps"], recipe.config["stop_on"]) == (-1, ["error", "kl.spike"])
    assert recipe.config["generation_kwargs"] == {"min_p": 0.01}
    assert (recipe.model.model_name_or_path, recipe.arguments.model_factory) == ("a/b", None)
    assert (recipe.arguments.dataset_name, recipe.arguments.dataset_factory) == ("a.csv", None)


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        ("--bf16", "bf16", True),
        ("--no_group_routing", "group_routing", False),
        ("--report_to wandb tensorboard", "report_to", ["wandb", "tensorboard"]),
        ("--reward_weights 1 -0.5", "reward_weights", [1.0, -0.5]),
        ("--eval_strategy no", "eval_strategy", "no"),
    ],
)
def test_every_kind_of_key_is_a_flag(write_recipe, load, flags, key, expected):
    assert load(write_recipe(), flags.split()).config[key] == expected


def test_torchrun_s_arguments_keep_their_dashes(write_recipe, load):
    recipe = load(write_recipe("master-port: 29501"), ["--nproc-per-node", "2", "--standalone"])
    assert recipe.launcher == {"master_port": "29501", "nproc_per_node": "2", "standalone": "true"}


def test_a_key_that_is_not_given_is_not_passed_on(tmp_path, load):
    path = tmp_path / "short.yaml"
    path.write_text("model_name_or_path: a/b\ndataset_name: c/d\nreward_funcs: e.f\nbeta: 0")
    assert load(path, ["--max_steps", "1"]).config == {"beta": 0.0, "max_steps": 1}


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("max_steps: TODO", "--max_steps 2"),
        ("max_steps:", "--max_steps=2"),
        ("ratio_audit: <ask>", "--no_ratio_audit"),
        ("loss_type: [pick, one]", "--loss_type grpo"),
        ("nproc_per_node: [TODO]", "--nproc_per_node 1"),
        ("datasets: TODO", "--dataset_name a.csv"),
    ],
)
def test_a_placeholder_that_a_flag_replaces_is_never_read(write_recipe, load, line, flags):
    expected = load(write_recipe(), flags.split())
    assert load(write_recipe(line), flags.split()) == expected
    with pytest.raises(ValueError, match=line.partition(":")[0]):
        load(write_recipe(line))


def test_an_old_recipe_hears_at_once_what_became_of_each_key(write_recipe, capsys):
    text = "torch_dtype: bfloat16\nmax_prompt_length: 512\noverwrite_output_dir: true\nwarmup_ratio: 0.1\nbeta: low"
    assert main(["train", "--config", str(write_recipe(f"{text}\ncosine_max_len: 9")), "--max_stepz", "1"]) == 2
    message = capsys.readouterr().err
    for expected in (
        "7 mistakes",
        "'torch_dtype'. It was renamed to 'dtype'",
        "'max_prompt_length'. It was removed. Prompts are no longer cut",
        "'overwrite_output_dir'. It was removed",
        "Give its value to warmup_steps",
        "beta: Input should be a valid number",
        "'cosine_max_len'. `grpo-guard train --keys`",
    ):
        assert expected in message
    assert message.count("Did you mean") == 1 and "'max_steps'" in message


OF_EVERY_KIND = """
torch_dtype: bfloat16
dataset_prompt_column: problem
model_name_or_path: ./absent
learning_rate: fast
replay_fraction: 2
num_generations: 3
reward_funcs: [accuracy, format, user_code.needs_banned]
reward_weights: [1, 1]
eval_strategy: steps
dataset_test_split: validation
"""


@pytest.mark.parametrize("ranks", ["", "nproc_per_node: 3"])
def test_mistakes_of_every_kind_are_told_at_once(tmp_path, write_recipe, capsys, ranks):
    assert main(["train", "--config", str(write_recipe(OF_EVERY_KIND + ranks, without=["model_factory"]))]) == 2
    heading, *messages = capsys.readouterr().err.splitlines()
    expected = [
        "It was renamed to 'dtype'",
        "Here it is 'prompt_column'",
        "learning_rate: Input should be a valid number",
        "there is no folder ./absent",
        "replay_fraction must be between 0 and 1",
        *([] if ranks else ["must be divisible by"]),
        "'accuracy' is neither",
        "'format' is neither",
        "reward_weights has 2 values for 3 rewards",
        "no column 'problem', which prompt_column needs",
        "eval_dataset: there is no split 'validation'",
    ]
    assert heading == f"grpo-guard: error: {len(expected)} mistakes:" and "no column 'banned'" in messages[-2]
    for part, message in zip(expected, messages, strict=True):
        assert part in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text",
    [
        "per_device_train_batch_size: six\nnum_generations: 3",
        "eval_strategy: step\neval_dataset: test",
        "reward_funcs: user_cod.digit_share\nsuccess_reward: digit_share\nreward_weights: [1]",
        "dataset_factory: user_code.sumz\neval_strategy: steps\nshadow_dataset: test",
    ],
)
def test_what_only_follows_from_a_mistake_is_not_told(write_recipe, capsys, text):
    assert main(["train", "--config", str(write_recipe(text))]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_renamed_key_is_gone_and_its_new_name_exists():
    assert not {*_RENAMED, *_INSTEAD} & recipe_keys().keys()
    assert set(_RENAMED.values()) <= recipe_keys().keys()


def test_own_checks_may_bring_own_codes(arguments_of):
    assert arguments_of("checks: [user_code.Shop]\nstop_on: [mine.code]")["args"].stop_on == ["mine.code"]


CAPPED = "{call: trl_grpo_guard.rewards.cap_reward, reward_func: user_code.digit_share, broken: user_code.needs_banned}"
MISTAKES = {
    "learning_rat: 1": "unknown key 'learning_rat'. Did you mean 'learning_rate'?",
    "nproc_per_nod: 2": "Did you mean 'nproc_per_node'?",
    "max_steps: 1.5": "max_steps: Input should be a valid integer, got a number with a fractional part (got 1.5)",
    "max_steps:": "max_steps: it has no value",
    "beta: 0,1": "beta: Input should be a valid number, unable to parse string as a number (got '0,1')",
    "beta: .nan": "beta: Input should be a valid number",
    "weight_decay: nan": "NaN is no setting",
    "beta: true": "beta: Input should be a valid number",
    "use_peft: maybe": "use_peft: Input should be a valid boolean",
    "generation_kwargs: [1]": "generation_kwargs: Input should be a valid dictionary",
    "num_generations: 0": "num_generations: Input should be greater than 0",
    "num_generations: 3": "(8) must be divisible by",
    "per_device_train_batch_size: 128": "one batch takes 32 prompts, and the training set has 16",
    "seed: -1": "seed: Input should be greater than or equal to 0",
    "top_p: 80": "top_p: Input should be less than or equal to 1",
    "replay_fraction: 2": "replay_fraction must be between 0 and 1",
    "loss_type: dr-grpo": "not 'dr-grpo'. Did you mean 'dr_grpo'?",
    "scale_rewards: groups": "scale_rewards: expected one of group, batch, none",
    "lr_scheduler_type: cosin": "Did you mean 'cosine'?",
    "report_to: [wanbd]": "Did you mean 'wandb'?",
    "dtype: bf16": "dtype: expected one of",
    "kl_mode: reward": "kl_mode='reward' needs a reference model",
    "stop_on: [kl.spyke]": "stop_on has 'kl.spyke', which is no finding code or severity. Did you mean 'kl.spike'?",
    "model_name_or_path: a/b": "model_name_or_path and model_factory are both set",
    "model_factory:": "model_name_or_path is missing",
    "dataset_factory:": "dataset_name is missing",
    "reward_funcs: []": "reward_funcs is missing",
    "datasets: [{pth: a}]\ndataset_factory:": "unexpected keyword argument 'pth'",
    "shadow_dataset: {path: a/b, splt: c}": "unexpected keyword argument 'splt'",
    "parallelism_config: {tp_sise: 1}": "unexpected keyword argument 'tp_sise'",
    "prompt_selection: ledgr": "Did you mean 'ledger'?",
    "standalone: maybe": "standalone: expected true or false",
    "nnodes: [1]": "nnodes: Input should be a valid string",
    "mixed_precision: bf61": "accelerate: argument --mixed_precision",
    "stage_func: {call: trl_grpo_guard.hint_stages, column: no}": "column: expected text, not False. Put it in quotes",
    "reward_funcs: acuracy_reward": "Did you mean 'accuracy_reward'?",
    "reward_funcs: user_code.digit_shar": "reward_funcs: user_code has no 'digit_shar'. Did you mean 'digit_share'?",
    "reward_funcs: user_cod.f": "No module named 'user_cod'",
    "reward_funcs: trl_grpo_guard.reward.f": "No module named 'trl_grpo_guard.reward'",
    "reward_funcs: broken_module.f": "importing broken_module raised ModuleNotFoundError: No module named 'absent'",
    "reward_funcs: math.pi": "math.pi gives a float, not a function",
    "reward_funcs: user_code.takes_no_kwargs": "takes_no_kwargs in reward_funcs must take **kwargs",
    "reward_funcs: {cal: a.b}": "a mapping such as {call: PATH, ...}, not {'cal': 'a.b'}",
    "reward_funcs: {call: trl_grpo_guard.rewards.clamp_reward, hihg: 1}": "no argument 'hihg'. Did you mean 'high'?",
    "reward_funcs: {call: trl_grpo_guard.rewards.clamp_reward}": "required positional argument: 'reward_func'",
    "reward_funcs: accuracy_reward": "no column 'solution', which accuracy_reward in reward_funcs needs",
    f"reward_funcs: {CAPPED}": "no column 'banned'",
    "behavior_funcs: user_code.needs_banned": "no column 'banned', which needs_banned in behavior_funcs needs",
    "environment_factory: user_code.Till": "no column 'customer', which reset in environment_factory needs",
    "environment_factory: {call: user_code.Shop}": "write `partial:` for `call:`",
    "reward_weights: [1, 2]": "reward_weights has 2 values for 1 rewards",
    "success_reward: digit_shar": "Did you mean 'digit_share'?",
    "task_column: answr": "no column 'answr', which task_column needs",
    "stage_func: {call: trl_grpo_guard.hint_stages, column: answr}": "no column 'answr', which hint_stages",
    "stage_func: {call: trl_grpo_guard.hint_stages, column: a, fractions: [2]}": "needs fractions between 0 and 1",
    "step_reward_funcs: user_code.needs_banned": "no column 'banned'",
    "hint_column: solution": "no column 'solution', which hint_column needs",
    "prompt_column: question": "no column 'question', which prompt_column needs",
    "dataset_train_split: trian": "there is no split 'trian' among ['train', 'test']. Did you mean 'train'?",
    "eval_dataset: test": "Set eval_strategy",
    "shadow_dataset: tset": "shadow_dataset: there is no split 'tset' among ['train', 'test'].",
    "shadow_dataset: held.jsonl": "shadow_dataset: held.jsonl: no such file",
    "resume_from_checkpoint: true": "resume_from_checkpoint: there is no checkpoint in out",
    "resume_from_checkpoint: out/checkpoint-9": "resume_from_checkpoint: there is no folder",
    "fsdp_config: fsdp.json": "fsdp_config: fsdp.json: no such file",
    "accelerate_config: zero4": "accelerate_config: 'zero4' is no file",
    "nproc_per_node: two": "nproc_per_node: expected a whole number",
    "--max_stepz 1": "unknown flag '--max_stepz'. Did you mean 'max_steps'?",
    "--max-steps 1": "unknown flag '--max-steps'. Did you mean 'max_steps'?",
    "--no_max_steps": "unknown flag '--no_max_steps'",
    "--max_steps": "--max_steps: this flag needs a value",
    "--max_steps 1 2": "--max_steps: this flag takes one value",
    "--dataset_name broken_module.csv": "dataset_name: broken_module.csv: no such file. Did you mean",
    "--dataset_name broken_module.py": "a prompt file ends in one of",
    "--model_name_or_path ./absent": "model_name_or_path: there is no folder ./absent",
    "--config absent.yaml": "absent.yaml: no such file",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_one_message_before_any_model_is_built(tmp_path, write_recipe, capsys, mistake):
    (tmp_path / "broken_module.py").write_text("import absent")
    text, flags = ("", mistake.split()) if mistake.startswith("--") else (mistake, [])
    assert main(["train", "--config", str(write_recipe(text)), *flags]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert MISTAKES[mistake] in message
    assert not (tmp_path / "out").exists()


def test_keys_lists_help_texts(capsys):
    assert main(["train", "--keys"]) == 0
    assert "min_group_std (default 0.05): A group whose rewards" in capsys.readouterr().out


def test_a_key_that_an_older_transformers_lacks_goes_to_its_earlier_name(tmp_path, load, monkeypatch):
    monkeypatch.delitem(recipe_keys(), "activation_checkpointing", raising=False)
    path = tmp_path / "recipe.yaml"
    path.write_text(FOR_TRL + "activation_checkpointing: false")
    config = load(path).config
    assert config["gradient_checkpointing"] is False and "activation_checkpointing" not in config
