import json
from pathlib import Path

import pytest

from trl_grpo_guard import GuardedGRPOConfig
from trl_grpo_guard.cli.main import main
from trl_grpo_guard.cli.train import trainer_arguments
from trl_grpo_guard.monitor.storage import read_lines
from trl_grpo_guard.objective.loss import refuse_impossible_objective

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_recipe_builds_all_but_its_model(load, path):
    flags = ["--use_cpu"]
    if "gsm8k" in path.stem:
        Path("own.jsonl").write_text(json.dumps({"question": "3 and 4?", "answer": "3 + 4 = 7\n#### 7"}))
        flags += ["--dataset_name", "own.jsonl", "--shadow_dataset", "own.jsonl"]
    built = trainer_arguments(load(path, flags))
    args = built["args"]
    refuse_impossible_objective(args, args, has_step_rewards="step_reward_funcs" in built)
    assert built["train_dataset"][0]["prompt"]
    assert args.output_dir == f"runs/{path.stem}"
    reuses_batches = args.num_iterations > 1 or args.steps_per_generation > args.gradient_accumulation_steps
    assert reuses_batches or args.importance_sampling_level == "token"


def test_a_stored_recipe_with_predicted_prompts_opens_with_the_ledger(load):
    recipe = load(Path(__file__).parents[1] / "fixtures/third-release/recipe.yaml")
    args = GuardedGRPOConfig(**recipe.config)
    assert (args.prompt_selection, args.save_strategy, args.score_with_positions) == ("ledger", "no", False)


def test_the_lagging_sampler_lags_until_it_is_synced(recipes):
    flags = "--model_factory user_code.untrained_model --reward_funcs addition_parts.closeness --learning_rate 1e-2"
    flags += " --max_steps 5 --logging_steps 1 --output_dir out"
    assert main(["train", "--config", str(recipes / "addition_sampler_correction.yaml"), *flags.split()]) == 0
    gaps = [line["guard/ratio/sampler_gap"] for line in read_lines(Path("out/guard/metrics.jsonl")) if "loss" in line]
    assert [gap > 1e-3 for gap in gaps] == [False, True, True, True, False]


def test_the_manual_lists_every_recipe(recipes):
    manual = (recipes.parent / "docs" / "recipes.md").read_text()
    assert RECIPES
    assert [path.name for path in RECIPES if f"`{path.name}`" not in manual] == []
