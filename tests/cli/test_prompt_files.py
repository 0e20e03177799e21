import json

import pytest

from trl_grpo_guard.cli.files import read_columns
from trl_grpo_guard.monitor.errors import InputError

COLUMNS = {"prompt": ["Café, 3 + 4?", 'Say "NA"\ntwice'], "answer": ["007", "NA"]}
CSV = 'prompt,answer\n"Café, 3 + 4?",007\n"Say ""NA""\ntwice",NA\n'
SEMICOLONS = 'prompt;answer\nCafé, 3 + 4?;007\n"Say ""NA""\ntwice";NA\n'
ROWS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_columns(path)


SAVED = {
    "clean.csv": CSV,
    "bom.CSV": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "spaced.csv": SEMICOLONS.replace(";", "; "),
    "stray_space.csv": CSV.replace(",007", ", 007 "),
    "blank_rows.csv": "\n" + CSV.replace("007\n", "007\n\n,\n  \n") + ",\n",
    "header_case.csv": CSV.replace("prompt,answer", "PROMPT ,Answer"),
    "empty_column.csv": 'prompt,answer,\n"Café, 3 + 4?",007,\n"Say ""NA""\ntwice",NA,\n',
    "pandas_index.csv": ',prompt,answer\n0,"Café, 3 + 4?",007\n1,"Say ""NA""\ntwice",NA\n',
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "clean.jsonl": JSONL,
    "bom_crlf.jsonl": JSONL.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
}


@pytest.mark.parametrize("name", SAVED)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == COLUMNS


def test_a_space_that_ends_every_prompt_is_meant(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,n\n1+1= ,2\n1+2= ,3")["prompt"] == ["1+1= ", "1+2= "]


@pytest.mark.parametrize("between", [",", ";", ", "])
def test_spaces_in_quotes_are_kept(tmp_path, between):
    rows = [("prompt", "answer"), ('" a"', '"    return x"'), ('5" nail ', '" "'), ('" say ""b"" "', '""')]
    table = read(tmp_path, "a.csv", "\n".join(map(between.join, rows)))
    assert table == {"prompt": [" a", '5" nail', ' say "b" '], "answer": ["    return x", " ", ""]}


def test_an_indent_is_kept_without_quotes_unless_it_only_lines_up_a_column(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,answer\na,    return x\nb,    7\nc,y")["answer"] == [
        "    return x",
        "7",
        "y",
    ]
    assert read(tmp_path, "a.csv", "prompt,  answer\na,       x\nbb,      y")["answer"] == ["x", "y"]


def test_a_comma_in_a_name_costs_no_indent(tmp_path):
    assert read(tmp_path, "a.csv", '"a, b",answer\nc,    return x')["answer"] == ["    return x"]


def test_one_column_is_not_split_and_an_empty_one_stays(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\na b; c\nd") == {"prompt": ["a b; c", "d"]}
    assert read(tmp_path, "a.csv", "prompt,hint\na,\nb,") == {"prompt": ["a", "b"], "hint": ["", ""]}


def test_a_very_long_cell(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000) == {"prompt": ["x" * 200_000]}


def test_json_keeps_late_keys_chats_and_line_separators(tmp_path):
    table = read(tmp_path, "a.jsonl", '{"prompt": "a\u2028b"}\n{"prompt": "c", "hint": 1}')
    assert table == {"prompt": ["a\u2028b", "c"], "hint": [None, 1]}
    chat = [{"role": "user", "content": "a"}]
    assert read(tmp_path, "a.jsonl", json.dumps({"prompt": chat})) == {"prompt": [chat]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nOne, two,3", "Expected 2 fields in line 2, saw 3. .* needs quotes"),
        ("a.csv", "Sums\n\nprompt,answer\na,1", "The first line must be the header"),
        ("a.csv", "Sums,\nprompt,answer\na,1", "a column has cells and no name"),
        ("a.csv", "prompt,answer\na,1\nb", "row 2 has 1 of the header's 2 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2', "quote"),
        ("a.csv", "prompt,Prompt\na,b", "has a column twice"),
        ("a.csv", "prompt,answer\na,1\nTotal,1", "looks like a row of totals"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "Save the file as UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2, .* Unterminated string"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1, .* the key 'prompt' is a duplicate"),
        ("a.jsonl", '{"n": 99999999999999999999}', "does not fit 64 bits"),
        ("a.jsonl", '"a"\n"b"', "row 1 must be an object"),
        pytest.param("a.jsonl", "[" * 100_000, "recursion depth", id="deep"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)
