import json

import pytest

from trl_grpo_guard.cli.errors import InputError
from trl_grpo_guard.cli.files.rows import read_table

COLUMNS = {"prompt": ["Café, 3 + 4?", 'Say "NA"\ntwice'], "answer": ["007", "NA"]}
CSV = 'prompt,answer\n"Café, 3 + 4?",007\n"Say ""NA""\ntwice",NA\n'
SEMICOLONS = 'prompt;answer\nCafé, 3 + 4?;007\n"Say ""NA""\ntwice";NA\n'
ROWS = [dict(zip(COLUMNS, values, strict=True)) for values in zip(*COLUMNS.values(), strict=True)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, content, expected=("prompt",), **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, expected, **options)


SAVED = {
    "clean.csv": CSV,
    "bom.CSV": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel_unicode.tsv": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "spaced.csv": SEMICOLONS.replace(";", "; "),
    "stray_space.csv": CSV.replace(",007", ", 007 "),
    "blank_rows.csv": "\n" + CSV.replace("007\n", "007\n\n,\n  \n") + ",\n",
    "header_case.csv": CSV.replace("prompt,answer", "PROMPT ,Answer"),
    "title.csv": 'Sums, "week" 1, all, of them\n\n' + SEMICOLONS,
    "title_like_header.csv": "Prompt,\n" + CSV,
    "empty_column.csv": 'prompt,answer,\n"Café, 3 + 4?",007,\n"Say ""NA""\ntwice",NA,\n',
    "pandas_index.csv": ',prompt,answer\n0,"Café, 3 + 4?",007\n1,"Say ""NA""\ntwice",NA\n',
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "clean.jsonl": JSONL,
    "bom_crlf.jsonl": JSONL.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
    "key_case.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]).columns == COLUMNS


def test_rows_keep_their_lines(tmp_path):
    assert read(tmp_path, "a.csv", 'Title\n\nprompt,n\n"a\nb",1\n\nc,2').places == ["line 4", "line 7"]


def test_a_space_that_ends_every_prompt_is_meant(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,n\n1+1= ,2\n1+2= ,3").columns["prompt"] == ["1+1= ", "1+2= "]


@pytest.mark.parametrize("between", [",", ";", ", "])
def test_spaces_in_quotes_are_kept(tmp_path, between):
    rows = [("prompt", "answer"), ('" a"', '"    return x"'), ('5" nail ', '" "'), ('" say ""b"" "', '""')]
    table = read(tmp_path, "a.csv", 'A "title\n' + "\n".join(map(between.join, rows)), ["prompt", "answer"])
    assert table.columns == {"prompt": [" a", '5" nail', ' say "b" '], "answer": ["    return x", " ", ""]}


def test_an_indent_is_kept_without_quotes_unless_it_only_lines_up_a_column(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,answer\na,    return x\nb,    7\nc,y").columns["answer"] == [
        "    return x",
        "7",
        "y",
    ]
    assert read(tmp_path, "a.csv", "prompt,  answer\na,       x\nbb,      y").columns["answer"] == ["x", "y"]


def test_a_column_takes_the_spelling_that_is_asked_for(tmp_path):
    assert list(read(tmp_path, "a.csv", "QUESTION,Kind\na,b", expected=["Question"]).columns) == ["Question", "kind"]


def test_a_very_long_cell(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000).columns == {"prompt": ["x" * 200_000]}


def test_trl_s_csv_builder_keeps_numbers_but_not_at_the_cost_of_zeros(tmp_path):
    table = read(tmp_path, "a.csv", "prompt,Level,code\na,1,007\nb,,8", as_written=True)
    assert table.columns == {"prompt": ["a", "b"], "Level": [1, None], "code": ["007", "8"]}


def test_json_keeps_late_keys_chats_and_line_separators(tmp_path):
    table = read(tmp_path, "a.jsonl", '{"prompt": "a\u2028b"}\n{"prompt": "c", "hint": 1}')
    assert table.columns == {"prompt": ["a\u2028b", "c"], "hint": [None, 1]}
    chat = [{"role": "user", "content": "a"}]
    assert read(tmp_path, "a.jsonl", json.dumps({"prompt": chat})).columns == {"prompt": [chat]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nOne, two,3", "line 2 has a cell, '3', that the header on line 1 does not name"),
        ("a.csv", "prompt,answer\na,1\nb", "line 3 has 1 of the 2 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2', "line 2 has an unclosed quote"),
        ("a.csv", "prompt,Prompt\na,b", "has the column 'prompt' twice"),
        ("a.csv", "prompt,answer\na,1\nTotal,1", "line 3 looks like a row of totals"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b', "line 2, column 12 is not valid JSON"),
        ("a.jsonl", '{"prompt": "a",}', "a comma too many"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' is a duplicate"),
        ("a.jsonl", '{"n": "007"}\n{"n": 8}', "'n' is text in line 1 but a number in line 2"),
        ("a.jsonl", '{"n": 99999999999999999999}', "does not fit 64 bits"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "could both be 'prompt'"),
        ("a.jsonl", '"a"\n"b"', "line 1 must be an object"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(tmp_path, name, content)
