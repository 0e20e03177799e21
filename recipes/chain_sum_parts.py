"""reasoning-gym's chain sums (Apache-2.0) for SmolLM2, as in "4 - 7 + 5". Needs `pip install reasoning-gym`."""

import reasoning_gym
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAWN, TEST_ROWS = 6000, 500


def _sums(terms):
    sizes = {"min_terms": terms, "max_terms": terms, "min_digits": 1, "max_digits": 1}
    return reasoning_gym.create_dataset("chain_sum", size=DRAWN, seed=0, **sizes)


TWO_TERMS, THREE_TERMS = _sums(2), _sums(3)


def build_model(folder):
    """The same weights, in a model whose completion ends with its line."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.encode("\n"), *tokenizer.encode("\n\n")]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def build_dataset():
    """Sums of three terms, none of them twice. Each has one stage: a sum of two."""
    rows = {
        whole["question"]: _row(whole) | {"kind": "chain_sum", "stages": [_row(easier)]}
        for whole, easier in zip(THREE_TERMS, TWO_TERMS, strict=True)
    }
    rows = list(rows.values())
    return DatasetDict(train=Dataset.from_list(rows[TEST_ROWS:]), test=Dataset.from_list(rows[:TEST_ROWS]))


def correct(completions, answer, **kwargs):
    """1 where the library's verifier gives full marks."""
    return [
        float(THREE_TERMS.score_answer(text.strip(), {"answer": right}) == 1)
        for text, right in zip(completions, answer, strict=True)
    ]


def _row(entry):
    return {"prompt": f"{entry['question']}\nAnswer:", "answer": entry["answer"]}
