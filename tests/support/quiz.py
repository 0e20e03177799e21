"""A sampler that follows a script, so that a test knows each row's pass rate. Its answers are `a` to `j`."""

from .tiny import EOS, LETTERS, WORDS, make_trainer, prompts

PASSES = {"easy": 4, "hard": 0, "mixed": 2, "rare": 1, "partial": 0}  # of 4


def quiz(*cycle, count=32, chat=False, **columns):
    columns = {"kind": lambda row: cycle[row % len(cycle)], "answer": lambda row: LETTERS[1 + row % 7]} | columns
    return prompts(count, chat, id=lambda row: row, **columns)


def right_letter(completions, answer, **_):
    """1 for the answer, and half for `i`, which stands for "I do not know"."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [1.0 if text.strip() == right else 0.5 * (text == "i") for text, right in zip(texts, answer, strict=True)]


class Scripted:
    """A `rollout_func`. `asked` holds the id of each group's row."""

    def __init__(self, dataset):
        self.rows = {str(row["prompt"]): row for row in dataset}
        self.asked = []

    def __call__(self, prompts, trainer):
        rows = [self.rows[str(prompt)] for prompt in prompts]
        self.asked += [row["id"] for row in rows[::4]]
        words = [
            row["answer"] if place % 4 < PASSES[row["kind"]] else "i" if row["kind"] == "partial" else "j"
            for place, row in enumerate(rows)
        ]
        texts = [prompt if isinstance(prompt, str) else f"{prompt[-1]['content']} <agent>" for prompt in prompts]
        return {
            "prompt_ids": trainer.processing_class(texts)["input_ids"],
            "completion_ids": [[WORDS.index(word), EOS] for word in words],
            "logprobs": None,
        }


def scripted(tmp_path, dataset, **options):
    options = {"reward_funcs": right_letter, "rollout_func": Scripted(dataset)} | options
    return make_trainer(tmp_path, train_dataset=dataset, **options)
