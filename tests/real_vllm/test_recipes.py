"""The shipped vLLM recipes, on a model and a dataset that are small enough, and easy enough to give a signal."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.tiny import make_tokenizer
from trl_grpo_guard import read_run
from trl_grpo_guard.cli.main import main

from . import engines

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*vllm*.yaml"))
SMALLER = "--use_cpu --bf16 false --report_to none --max_completion_length 16 --max_steps 8 --save_steps 8"
SMALLER += " --learning_rate 1e-4 --per_device_train_batch_size 8"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has words for an answer, and so gives a right one now and then."""
    folder = shutil.copytree(engines.small_model("llama"), tmp_path_factory.mktemp("model") / "model")
    make_tokenizer().save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    renamed = {"a": "####", "b": "1", "c": "2", "d": "#### 1", "e": "#### 2"}
    tokenizer["model"]["vocab"] = {
        renamed.get(word, word): index for word, index in tokenizer["model"]["vocab"].items()
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_rows(path, numbers):
    questions = (" ".join("fghij"[int(digit) % 5] + " f" * (digit > "4") for digit in str(n)) for n in numbers)
    path.write_text("".join(json.dumps({"question": q, "answer": "f g h i\n#### 1"}) + "\n" for q in questions))
    return str(path)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_makes_real_updates(tmp_path, monkeypatch, model, recipe):
    engines.colocate(monkeypatch, "bfloat16")
    steps = "--steps_per_generation 4" if "gspo" in recipe.stem else ""
    flags = ["--model_name_or_path", str(model), "--output_dir", str(tmp_path / "run")]
    flags += ["--dataset_name", write_rows(tmp_path / "train.jsonl", range(100, 300))]
    flags += ["--shadow_dataset", write_rows(tmp_path / "test.jsonl", range(10000, 10008))]
    flags += f"{SMALLER} --gradient_accumulation_steps 2 {steps}".split()
    assert main(["train", "--config", str(recipe), *flags]) == 0

    run = read_run(tmp_path / "run")
    assert not [found for found in run.findings if found.severity == "error" or found.code.startswith("guard.")]
    assert next(link.status for link in run.verdict.links if link.name == "sampler") == "ok"
    assert (run.metrics["grad_norm"] > 0).sum() >= 6
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "run/checkpoint-8"))
    assert all(not after[name].equal(before[name]) for name in before)
