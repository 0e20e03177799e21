import json
from pathlib import Path

import pytest
from datasets import Dataset, IterableDataset

from trl_grpo_guard.monitor.errors import InputError

ROWS = [{"prompt": "3+4=", "answer": "007"}, {"prompt": "2024-01-02", "answer": "1.50"}]
CSV = "Prompt;Answer\r\n3+4=;007\r\n2024-01-02;1.50\r\n"


def write(name, rows=ROWS):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        Dataset.from_list(rows).to_parquet(path)
    else:
        path.write_text(CSV if path.suffix == ".csv" else "\n".join(map(json.dumps, rows)))
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "data [1]/a.parquet"])
def test_each_kind_of_file_gives_the_same_rows(arguments_of, name):
    assert list(arguments_of("dataset_config: main", "--dataset_name", write(name))["train_dataset"]) == ROWS


def test_a_file_can_be_streamed(arguments_of):
    flags = ["--dataset_name", write("a.csv"), "--dataset_streaming", "--prompt_as_chat"]
    dataset = arguments_of("", *flags)["train_dataset"]
    assert isinstance(dataset, IterableDataset)
    assert next(iter(dataset)) == {"prompt": [{"role": "user", "content": "3+4="}], "answer": "007"}


def test_folders_load_as_hub_datasets_do_and_from_save_to_disk(arguments_of):
    write("repo/train.parquet")
    write("repo/test.parquet", ROWS[:1])
    built = arguments_of("eval_strategy: epoch", "--dataset_name", "repo")
    assert (list(built["train_dataset"]), list(built["eval_dataset"])) == (ROWS, ROWS[:1])
    Dataset.from_list(ROWS).save_to_disk("saved")
    assert list(arguments_of("", "--dataset_name", "saved")["train_dataset"]) == ROWS


def test_a_mixture_is_read_as_trl_reads_it(arguments_of):
    Path("a.csv").write_text("prompt,answer,Level\na,x,1\nb,y,2")
    text = "datasets: [{path: csv, data_files: a.csv}, {path: csv, data_files: a.csv, split: 'train[:1]'}]"
    assert list(arguments_of(text, without=["dataset_factory"])["train_dataset"]["Level"]) == [1, 2, 1]
    with pytest.raises(InputError, match=r"a\.csv is a file. Give it as data_files"):
        arguments_of("datasets: [{path: a.csv}]", without=["dataset_factory"])


def test_a_mixture_keeps_what_looks_like_a_number_or_a_date_as_it_was_written(arguments_of):
    Path("a.csv").write_text("prompt,answer,price,hard\na,007,1.5,True\nb,12,,False")
    write("a.jsonl", [{"prompt": "c", "answer": "2025-04-18"}])
    read = [
        arguments_of(f"datasets: [{entry}]", without=["dataset_factory"])["train_dataset"].to_dict()
        for entry in ("{path: csv, data_files: a.csv}", "{path: json, data_files: {train: [a.jsonl]}}")
    ]
    assert read[0] == {"prompt": ["a", "b"], "answer": ["007", "12"], "price": [1.5, None], "hard": [True, False]}
    assert read[1]["answer"] == ["2025-04-18"]


def test_every_rank_would_draw_the_same_test_split(arguments_of):
    write("a.jsonl", [{"prompt": str(n), "answer": ""} for n in range(50)])
    text = "datasets: [{path: json, data_files: a.jsonl}]\ntest_split_size: 0.2\nshadow_dataset: test"
    first, second = (list(arguments_of(text, without=["dataset_factory"])["shadow_dataset"]) for _ in range(2))
    assert len(first) == 10
    assert first == second


def test_the_prompt_is_built_from_a_column_in_every_dataset(arguments_of):
    name = write("a.jsonl", [{"Question": "Why?", "answer": "7"}])
    text = f"prompt_column: question\nsystem_prompt: Be brief.\nshadow_dataset: {name}\neval_dataset: {name}"
    built = arguments_of(text, "--dataset_name", name, "--eval_strategy", "epoch")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    for key in ("train_dataset", "eval_dataset", "shadow_dataset"):
        assert list(built[key]) == [{"question": "Why?", "answer": "7", "prompt": chat}]


def test_a_chat_keeps_its_own_system_message(arguments_of):
    user, own = {"role": "user", "content": "a"}, {"role": "system", "content": "own"}
    name = write("a.jsonl", [{"prompt": chat, "answer": ""} for chat in ([user], [own, user])])
    dataset = arguments_of("system_prompt: added", "--dataset_name", name)["train_dataset"]
    assert list(dataset["prompt"]) == [[{"role": "system", "content": "added"}, user], [own, user]]


def test_a_chat_with_a_tool_call_survives_a_system_prompt(arguments_of):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"id": "007"}}}]}
    chats = [[{"role": "user", "content": "7"}], [call, {"role": "tool", "name": "f", "content": "1"}]]
    name = write("a.jsonl", [{"prompt": chat, "answer": ""} for chat in chats])
    dataset = arguments_of("system_prompt: s", "--dataset_name", name)["train_dataset"]
    assert list(dataset["prompt"]) == [[{"role": "system", "content": "s"}, *chat] for chat in chats]


PARTS = [{"type": "text", "text": "4"}]
UNEVEN = [
    {
        "prompt": [{"role": "user", "content": "123"}],
        "answer": {"value": "12", "cases": ["1", 1, "true", True, "null"]},
    },
    {"prompt": [{"role": "user", "content": PARTS}], "answer": {"value": 12, "cases": [[1], "[1]", {}, 0.5, None]}},
]


@pytest.mark.parametrize("text", ["", "dataset_streaming: true"])
@pytest.mark.parametrize("system", [False, True])
def test_nested_values_of_mixed_types_stay_as_they_were_written(arguments_of, text, system):
    text += f"\ndataset_name: {write('a.jsonl', UNEVEN)}" + "\nsystem_prompt: '4'" * system
    added = [[{"role": "system", "content": content}] * system for content in ("4", PARTS)]
    expected = [row | {"prompt": first + row["prompt"]} for row, first in zip(UNEVEN, added, strict=True)]
    rows = list(arguments_of(text, without=["dataset_factory"])["train_dataset"])
    assert json.dumps(rows, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_stages_with_different_keys_get_no_filler(arguments_of):
    rows = [{"prompt": "a", "answer": "1", "stages": [{"prompt": "b"}, {"answer": "007"}]}]
    assert list(arguments_of("", "--dataset_name", write("a.jsonl", rows))["train_dataset"]) == rows


@pytest.mark.parametrize(
    ("spec", "first", "rows"),
    [
        ("test", "2+0=", 16),
        ("a.csv", "3+4=", 2),
        ("{path: a.csv}", "3+4=", 2),
        ("{path: json, data_files: b.jsonl, split: train}", "1+1=", 1),
        ("user_code.sums", "2+0=", 16),
        ("{call: user_code.sums, rows: 3}", "2+0=", 3),
    ],
)
def test_a_shadow_dataset_in_each_form(arguments_of, spec, first, rows):
    write("a.csv")
    write("b.jsonl", [{"prompt": "1+1=", "answer": "2"}])
    shadow = arguments_of(f"shadow_dataset: {spec}")["shadow_dataset"]
    assert (shadow[0]["prompt"], len(shadow)) == (first, rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\n,(text)\na,1", "a.csv: row 1 has no prompt"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n\n{"answer": 2}', "a.jsonl: row 2 has no prompt"),
        ("a.jsonl", '{"prompt": ["a"], "answer": 1}', "a list of messages"),
        ("a.jsonl", '{"prompt": "\\ud83d", "answer": 1}', "a.jsonl: .*surrogates not allowed"),
        ("a.jsonl", '{"prompt": "a", "answer": ["b", 99999999999999999999999]}', "line 1, .* does not fit 64 bits"),
        ("a.jsonl", '{"answer": "007"}\n{"answer": 8}', "'answer' mixes types: row 1 has '007', and row 2 has 8"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "there is no column 'prompt'"),
        ("a.csv", "question,answer\na,1", "The columns are .'question', 'answer'.. Set prompt_column"),
        ("a.parquet", "not Parquet", "cannot be read as Parquet"),
    ],
)
def test_a_bad_row_is_named(arguments_of, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        arguments_of("", "--dataset_name", name)
