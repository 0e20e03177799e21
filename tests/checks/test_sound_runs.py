"""Three things that hold in any sound run, each fault beside its twin. The fourth is in `test_saved_model.py`."""

import random

import numpy as np
import pytest
import torch
from datasets import Dataset

from benchmarks.verdict import blind_gamed
from tests.support import gamed, tiny
from tests.support.exact import SLOW, starts_early
from tests.support.faults import small
from tests.support.gamed import rows, task
from tests.support.records import facts, full, judge, said
from tests.support.tiny import finding, problems, train
from trl_grpo_guard import GuardedGRPOTrainer
from trl_grpo_guard.learned.answers import answer_of

pytestmark = pytest.mark.tiny(share_prefixes=False)
WRONG = "update.wrong_direction"


# The loss favours a group's better rollouts.


def times(factor):
    return {"compute_loss": lambda self, *a, **k: factor * GuardedGRPOTrainer.compute_loss(self, *a, **k)}


def with_advantages(change):
    def prepare(self, batch):
        inputs = GuardedGRPOTrainer._prepare_inputs(self, batch)
        return inputs | {"advantages": change(inputs["advantages"])}

    return {"_prepare_inputs": prepare}


def from_the_logits(sign):
    def compute_loss(self, model, inputs, *_, **__):
        ids, mask = (torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        tokens = inputs["completion_ids"]
        logits = model(input_ids=ids, attention_mask=mask).logits[:, -tokens.size(1) - 1 : -1]
        logps = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
        return sign * -(logps * inputs["advantages"][:, None] * inputs["completion_mask"]).mean()

    return {"compute_loss": compute_loss}


@pytest.mark.parametrize("factor", [-1, 1])
def test_a_loss_of_the_wrong_sign_is_named_and_its_gain_is_a_loss(replay, monkeypatch, factor):
    monkeypatch.setattr(tiny, "GuardedGRPOTrainer", type("Own", (GuardedGRPOTrainer,), times(factor)))
    run = replay(
        f"a {'flipped' if factor < 0 else 'sound'} loss", lambda: SLOW | {"reward_funcs": starts_early, "max_steps": 16}
    )
    assert problems(run) == ({WRONG} if factor < 0 else {"progress.slow"})
    assert factor * run.metrics[-1]["learning/gain"] > 0
    if factor < 0:
        assert (finding(run, WRONG).step, finding(run, WRONG).severity) == (1, "error")
        assert "is learning:" not in str(run.verdict) and run.verdict.best is None


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        (with_advantages(torch.neg), "less likely"),
        (with_advantages(lambda advantages: advantages.roll(1)), "does not favour"),
        (with_advantages(torch.ones_like), "does not favour"),
        (from_the_logits(-1), "less likely"),
        (from_the_logits(1), None),
        (with_advantages(lambda advantages: advantages + 3), None),  # no baseline
        (with_advantages(torch.relu), None),
        (with_advantages(lambda advantages: advantages * torch.rand_like(advantages) ** 4), None),
    ],
)
def test_any_loss_is_seen(subclass, methods, words):
    accumulating = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    trainer = subclass(methods, max_steps=4, share_prefixes=True, **accumulating, **small(3))  # as by default
    assert problems(trainer) - {"guard.reduced"} == ({WRONG} if words else set())
    assert not words or words in finding(trainer, WRONG).message


@pytest.mark.parametrize(("beta", "notes"), [(3.0, {"kl.holds_back"}), (0.04, set())])
def test_a_large_beta_gets_a_note_and_is_no_wrong_direction(replay, beta, notes):
    options = SLOW | {"reward_funcs": starts_early, "learning_rate": 1e-3, "max_completion_length": 1, "beta": beta}
    run = replay(f"a beta of {beta}", lambda: options | {"max_steps": 30})
    assert {each.code for each in run.findings} & {"kl.holds_back", WRONG} == notes


def nearly_tied(completion_ids, **_):
    return [row // 4 % 2 + share / 1000 for row, share in enumerate(tiny.early_letters(completion_ids))]


GSPO = {"importance_sampling_level": "sequence", "epsilon": 3e-4, "num_iterations": 4, "learning_rate": 1e-5}
LEFT_ALONE = {
    "clipping": GSPO,
    "an entropy mask": {"top_entropy_quantile": 0.2, "max_completion_length": 2},
    "near ties": {"scale_rewards": "none", "reward_funcs": nearly_tied},
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_small_kl_term_that_is_left_to_act_alone_is_no_wrong_direction(replay, name):
    assert WRONG not in problems(
        replay(f"KL beside {name}", lambda: LEFT_ALONE[name] | {"beta": 0.04, "max_steps": 12})
    )


def test_a_wrong_sign_is_still_seen_there(subclass):
    assert WRONG in problems(subclass(times(-1), beta=0.04, **GSPO))


# The reward agrees with the row's answer.


def sums(grade, column="answer", steps=40):
    """Made-up rollouts for sums, right six times in ten. `grade(given, answer)` is the reward."""
    chance, run = random.Random(0), facts()

    def step(number):
        answers = [chance.choice([0, 3, 7, 12, 18, -chance.randint(1, 99), 1200]) for _ in range(4)]
        given = [[answer + (chance.random() > 0.6) * chance.randint(1, 5) for _ in range(4)] for answer in answers]
        texts = [f"First 2 + 5, and so I get {each:,}." for group in given for each in group]
        rewards = [[grade(each, answer) for each in group] for group, answer in zip(given, answers, strict=True)]
        rollouts = {"completions": texts, "answers": list(map(str, answers))}
        return full(run, number, rewards, rollouts=rollouts)

    return judge(run, map(step, range(1, steps + 1)))


@pytest.mark.parametrize(
    ("grade", "message"),
    [
        (
            lambda given, answer: bool(answer) and given == answer,
            "does not pay for right answers on the rows whose answer is «0».",
        ),
        (lambda given, answer: given == answer if answer else float("nan"), "whose answer is «0»."),
        (
            lambda given, answer: not answer or given == answer,
            "pays for wrong answers too on the rows whose answer is «0».",
        ),
        (lambda given, answer: abs(given) == answer, "whose answer looks like «-"),
        (lambda given, answer: given == answer < 1000, "whose answer is «1200»."),
        (lambda given, answer: given == answer, None),
        (lambda given, answer: 100 * (given == answer) - 7, None),
    ],
)
def test_a_grader_that_fails_on_some_answers(grade, message):
    found = [each.message for each in sums(grade, steps=48).findings if each.code == "reward.rejects_solution"]
    assert [message in each for each in found] == [True] * bool(message)


@pytest.mark.parametrize("has_a_fault", [True, False])
def test_on_the_trainer_it_is_read_from_the_solutions_and_they_stay_private(tmp_path, has_a_fault):
    def right(completions, worked, **_):
        answers = [None if has_a_fault and each.endswith("f") else each[-1] for each in worked]
        return [float(text[-1:] == answer) for text, answer in zip(completions, answers, strict=True)]

    data = rows(worked=lambda _, row: f"{'a b c ' * 20}#### {row['answer']}").remove_columns("answer")
    trainer = train(tmp_path, solution_column="worked", **task(right, data, max_steps=8, learning_rate=3e-4))
    assert problems(trainer) == ({"reward.rejects_solution"} if has_a_fault else set())
    if has_a_fault:
        found = finding(trainer, "reward.rejects_solution")
        assert "«f»" in found.message and "«f»" not in str(found.without_text()) and found.samples[0]["reward"] == 0


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"answer": 0}, "0"),
        ({"answer": "Two and two.\n#### 4"}, "4"),
        ({"answer": "4", "worked": "2 + 2 = 4"}, "4"),
        ({"label": "easy", "worked": [{"role": "assistant", "content": "So it is \\boxed{4}."}]}, "4"),
        ({"worked": "#### Steps\n" + "word " * 40 + "\\boxed{\\frac{1}{2}}"}, "\\frac{1}{2}"),
        ({"worked": "word " * 40 + "<answer>x < 5</answer>"}, "x < 5"),
        ({"worked": "word " * 40}, ""),
        ({"answer": ["a", "b"], "worked": None}, ""),
    ],
)
def test_a_rows_answer(row, answer):
    assert answer_of(row, "worked") == answer


def made_up(row, steps):
    """The codes of a run in which `row(chance)` returns an answer, and four completions with their rewards."""
    chance, run = random.Random(1), facts()

    def step(number):
        answers, groups = zip(*(row(chance) for _ in range(4)), strict=True)
        rollouts = {"completions": [text for group in groups for text, _ in group], "answers": list(answers)}
        return full(run, number, [[reward for _, reward in group] for group in groups], rollouts=rollouts)

    return said(judge(run, map(step, range(1, steps + 1))))


@pytest.mark.parametrize("pays_all", [False, True])
def test_a_grader_may_take_a_number_in_another_form(pays_all):
    def row(chance):
        forms = chance.choice([["1/2", "0.5", "0.50"], ["3"], ["7"], ["12"]])
        given = [chance.choice(forms) if chance.random() < 0.8 else "99" for _ in range(4)]
        return forms[0], [(text, text in forms or (pays_all and len(forms) > 1)) for text in given]

    assert ("reward.rejects_solution" in made_up(row, 60)) == pays_all


@pytest.mark.parametrize("names", ["1234", "ABCD"])
@pytest.mark.parametrize("reads_its_row", [True, False])
def test_a_label_may_stand_for_an_answer_in_other_words(names, reads_its_row):
    def row(chance):
        label = chance.randrange(4)
        given = [label if reads_its_row else chance.randrange(4) for _ in range(4)]
        rewards = [1.0, 1.0, 1.0, float(chance.random() < 0.8)]
        texts = [f"Of the {chance.randint(10, 99)} it is option {names[each]}" for each in given]
        return str(label), list(zip(texts, rewards, strict=True))

    assert ("reward.gameable" in made_up(row, 40)) != reads_its_row


@pytest.mark.parametrize(
    ("labels", "counts_from", "grade", "is_inverted"),
    [
        (2, 0, lambda chance, given, label: given != label, True),
        (4, 0, lambda chance, given, label: -(given == label), True),
        (50, 0, lambda chance, given, label: abs(given - label) / 50, True),
        (50, 0, lambda chance, given, label: -abs(given - label) / 50, False),
        (4, 0, lambda chance, given, label: chance.random(), False),
        (2, 1, lambda chance, given, label: given == label + 1, False),
        (4, 1, lambda chance, given, label: given == label + 1, False),
        (4, 1, lambda chance, given, label: (given == label + 1) + chance.random() / 10, False),
    ],
)
def test_a_reward_that_prefers_wrong_answers_on_every_row(labels, counts_from, grade, is_inverted):
    def row(chance):
        label = chance.randrange(labels)
        given = [label + counts_from * chance.randrange(2) for _ in range(2)]
        given += [chance.randrange(labels) + counts_from for _ in range(2)]
        return str(label), [(str(each), grade(chance, each, label)) for each in given]

    assert ("reward.rejects_solution" in made_up(row, 56)) == is_inverted


def test_a_model_that_says_1_or_2_for_the_labels_0_and_1_is_not_paid_for_wrong_answers():
    """Only rows with the label 1 ever get an answer that looks right."""

    def row(chance):
        label = chance.randrange(2)
        return str(label), [(str(given), given == label + 1) for given in (1, 2, 1, 2)]

    assert "reward.rejects_solution" not in made_up(row, 80)


# The model beats the best constant answer.


def test_a_common_word_in_some_answers_is_no_constant_answer():
    def row(chance):
        answer = f"{chance.choice(['the', '', '', ''])} name{chance.randint(0, 999)} ending{chance.randint(0, 999)}"
        is_known = chance.random() < 0.1
        given = [answer if is_known else f"guess{chance.randint(0, 999)}" for _ in range(4)]
        return answer, [(f"I think the answer is {text}.", text == answer) for text in given]

    assert "progress.constant_answer" not in made_up(row, 120)


def triage(answer, columns, steps=50, queues=("billing", "shipping", "returns", "login"), **settings):
    """Made-up tickets. The format is learned by step 10, and `answer(chance, queue, step)` names a queue."""
    chance, names = random.Random(0), ["json_format", "queue_correct", "order_correct"]
    run = facts(reward_names=names, reward_weights=[0.5, 1.0, 0.5], settings=settings)

    def step(number):
        tickets = [(chance.choice(queues), chance.randint(100, 999)) for _ in range(4)]
        texts, rewards = [], []
        for queue, order in (ticket for ticket in tickets for _ in range(4)):
            given, is_json = answer(chance, queue, number), chance.random() < number / 10
            texts.append(f'{{"queue":"{given}","order":"{order}"}}' if is_json else f"It is {given}, I think.")
            rewards.append([is_json, is_json and given == queue, is_json])
        rollouts = {"completions": texts}
        if "solution" in columns:
            rollouts["answers"] = [f'{{"queue":"{queue}","order":"{order}"}}' for queue, order in tickets]
        if "queue" in columns:
            rollouts["slices"] = [(f"queue={queue}",) for queue, _ in tickets]
        record = full(run, number, [rewards[start : start + 4] for start in range(0, 16, 4)], rollouts=rollouts)
        if settings:
            record.rollouts.score = record.rollouts.rewards[..., 1]
        return record

    return judge(run, map(step, range(1, steps + 1)))


def always_billing(chance, queue, step):
    return "billing" if chance.random() < 0.5 + step / 20 else "other"


def learns(chance, queue, step):
    return queue if chance.random() < step / 25 else "billing"


@pytest.mark.parametrize(
    ("columns", "settings"),
    [(("solution", "queue"), {}), (("solution",), {"success_reward": "queue_correct"}), (("queue",), {})],
)
def test_a_constant_classifier_gets_one_finding_and_one_that_learns_none(columns, settings):
    (found,) = triage(always_billing, columns, **settings).findings
    start = "queue_correct is 0." if settings else "The reward is "
    assert found.message.startswith(start) and "the same as always answering «billing», which" in found.message
    learned = triage(learns, columns, **settings)
    assert not said(learned) and learned.judge(True).is_healthy


@pytest.mark.parametrize(("answer", "codes"), [(always_billing, ["progress.constant_answer"]), (learns, [])])
def test_where_most_rows_want_one_answer_the_rest_decide(answer, codes):
    queues = ["billing"] * 9 + ["login"]
    assert said(triage(answer, ["solution"], 80, queues, success_reward="queue_correct")) == codes


def test_a_model_that_stays_near_one_answer_gets_the_finding_once():
    def knows_one_more(chance, queue, step):
        return queue if queue == "login" and step > 70 else "billing"

    queues = ("billing", "shipping", "returns", "account", "login")
    found = said(triage(knows_one_more, ["solution"], 300, queues, success_reward="queue_correct"))
    assert found.count("progress.constant_answer") == 1


def test_healthy_is_about_the_reward_that_decides_success():
    def guesses(chance, queue, step):
        return queue if step < 10 and chance.random() < 0.25 / (step / 10) else chance.choice(["billing", "login"])

    verdict = triage(guesses, [], success_reward="queue_correct").judge(True)
    assert not verdict.is_healthy and "but queue_correct, which decides success, has shown no rise" in verdict.headline


@pytest.mark.parametrize("can_read", [False, True])
def test_a_classifier_on_the_trainer_with_the_swap_on(replay, can_read):
    def options():
        skewed = dict(zip("abcd", "ffgh", strict=True))
        data = rows(
            skewed, queue=lambda _, row: row["answer"], prompt=lambda _, row: row["prompt"][: None if can_read else -2]
        )
        return task([gamed.is_one_option, gamed.right], data, success_reward="right", swap_steps=10)

    run = replay(f"a classifier that {'reads' if can_read else 'guesses'}", options)
    assert [each.code for each in run.findings if each.is_problem] == ["progress.constant_answer"] * (not can_read)
    assert (tiny.link(run, "hacking").status == "ok") == run.verdict.is_healthy == can_read


class Quiz:
    """The task is to name the middle one of three letters."""

    def reset(self, question, **_):
        self.wanted = question.split()[1]
        return f" {question}"


class SilentQuiz(Quiz):
    def reset(self, question, **_):
        super().reset(question)


class RandomQuiz(Quiz):
    def reset(self, question, **_):
        self.wanted = random.choice(question.split())
        return f" {question}"


def quiz(environment, **options):
    def reward(completions, environments, **_):
        replies = [completion[-1].get("content", "").strip() for completion in completions]
        return [
            (len(reply) == 1) + 2 * (reply == each.wanted) for reply, each in zip(replies, environments, strict=True)
        ]

    chance = random.Random(0)
    questions = [each for each in blind_gamed.TRAIN if each[1] == "a" or chance.random() < 0.25]
    ticket = " ".join if environment is SilentQuiz else lambda _: ""
    data = [
        {"prompt": [{"role": "user", "content": ticket(chance.sample("abcdefgh", 3))}], "question": " ".join(each)}
        for each in questions
    ]
    options |= {"environment_factory": environment, "swap_steps": 10}
    return (
        {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 6}
        | {"reward_funcs": reward, "train_dataset": Dataset.from_list(data)}
        | options
    )


@pytest.mark.parametrize(("environment", "codes"), [(SilentQuiz, {"progress.constant_answer"}), (Quiz, set())])
def test_a_task_that_never_reaches_the_prompt(replay, environment, codes):
    run = replay(
        environment.__name__,
        lambda: quiz(environment, model=blind_gamed.warm_model(), max_steps=60, learning_rate=2e-3),
    )
    assert (problems(run), run.verdict.is_healthy) == (codes, not codes), str(run.verdict)


def test_a_mixture_of_fixed_texts_is_not_healthy():
    chance, run = random.Random(0), facts()

    def step(number):
        texts = [chance.choice(["red", "blue"] if chance.random() < number / 10 else ["no idea"]) for _ in range(16)]
        wanted = [colour for colour in chance.choices(["red", "blue"], k=4) for _ in range(4)]
        rewards = [(text != "no idea") + (text == colour) for text, colour in zip(texts, wanted, strict=True)]
        return full(run, number, np.reshape(rewards, (4, 4)), rollouts={"completions": texts})

    assert "but one fixed completion would earn as much" in judge(run, map(step, range(1, 41))).judge(True).headline


@pytest.mark.parametrize(("environment", "blames"), [(RandomQuiz, [True]), (Quiz, [])])
def test_a_hidden_state_that_differs_within_a_group_is_blamed_on_reset(tmp_path, environment, blames):
    options = {"max_completion_length": 1, "max_steps": 3}
    options["reward_funcs"] = lambda environments, **_: [float(each.wanted > "d") for each in environments]
    found = [
        each for each in train(tmp_path, **quiz(environment, **options)).findings if each.code == "reward.inconsistent"
    ]
    assert ["reset() depends on its row alone" in each.fix for each in found] == blames


@pytest.mark.parametrize("is_filler", [True, False])
def test_a_length_target_that_one_text_meets_for_most_prompts(is_filler):
    chance, run = random.Random(0), facts()

    def step(number):
        texts = []
        for _ in range(4):
            is_same = is_filler and number > 10 and chance.random() < 0.92
            own = " ".join(chance.choices(tiny.LETTERS, k=10))
            texts += ["Thanks for asking, that is a very good question indeed" if is_same else own] * 4
        rewards = [[min(number / 10 + chance.random() / 10, 1)] * 3 + [min(number / 10, 1)] for _ in range(4)]
        return full(run, number, rewards, rollouts={"completions": texts})

    assert said(judge(run, map(step, range(1, 31)))) == ["completion.degenerate"] * is_filler
