import pytest

from trl_grpo_guard.cli.files import parse_yaml, read_recipe
from trl_grpo_guard.monitor.errors import InputError

CLEAN = "name: café\nrates: [1e-6, {low: 5E-7}]\nanswer: 007\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 25))


def read(tmp_path, content, env_flag=None):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe(path, env_flag)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # note\r"),
        f"---\n{CLEAN}",
        f"format_version: 1\n{CLEAN}",
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == ({"name": "café", "rates": [1e-6, {"low": 5e-7}], "answer": "007"}, {})


def test_scalars_with_no_declared_type():
    text = "[no, 'no', ~, 1_000, -2.5, .inf, '3', !!str 4, 010, 12:30, 2024-01-02, {50256: 1}]"
    expected = [False, "no", None, 1000, -2.5, float("inf"), "3", "4", "010", "12:30", "2024-01-02", {50256: 1}]
    assert parse_yaml(text) == expected


def test_an_alias_is_text_only_at_the_top_and_a_merge_may_be_overridden(tmp_path):
    entries, _ = read(tmp_path, "rate: &rate 1e-3\nbase: &base {a: *rate, b: 2}\nderived: {<<: *base, b: 3}")
    assert entries == {"rate": "1e-3", "base": {"a": 0.001, "b": 2}, "derived": {"a": 0.001, "b": 3}}


def test_env_is_exported_as_trl_does_and_a_flag_adds_to_it(tmp_path):
    _, env = read(tmp_path, "env: {A: true, B: 0, C: 007, D: x, E: 12e34}", "{D: y, F: 1.10}")
    assert env == {"A": "True", "B": "0", "C": "007", "D": "y", "E": "12e34", "F": "1.10"}


REFUSED = {
    "'beta' on line 3 is a duplicate": "beta: 1\nseed: 2\nbeta: 3",
    "'a' on line 3 is a duplicate": "outer:\n  a: 1\n  'a': 2",
    r"character '\\t' .* at line 2": "env:\n\tA: 1",
    "line 2 has a no-break space": "env:\n\xa0\xa0seed: 1",
    "line 1 has a no-break space": "seed:\xa01\nbeta: 2",
    "not valid YAML: .* at line 2": "a: [1\nb: 2",
    "not UTF-8": "a: café".encode("cp1252"),
    "Save the file as UTF-8": CLEAN.encode("utf-16"),
    "unacceptable character #x001b": "a: \x1b[31m",
    "another document": "a: 1\n---\nb: 2",
    "could not determine a constructor": "a: !!python/name:os.getcwd",
    "is a mapping": "- a",
    "is empty": "\n",
    "format_version is '2', and this release reads 1": "format_version: 2\nkey_of_the_future: 1",
    "env: expected a mapping": "env: [A]",
    "recursion depth": "a:\n" + "- " * 2000 + "b",
    "limit of 10,000 values": ALIAS_BOMB,
    "with aliases expanded": "a: &a [*a]",
    "undefined alias": "a: *b",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=f"recipe.yaml: .*{message}"):
        read(tmp_path, REFUSED[message])
