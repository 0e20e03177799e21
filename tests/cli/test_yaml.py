import pytest

from trl_grpo_guard.cli.errors import InputError
from trl_grpo_guard.cli.files.scalars import inferred
from trl_grpo_guard.cli.files.yaml_file import MAX_BYTES, parse_yaml
from trl_grpo_guard.cli.recipe.source import read_source

CLEAN = "name: café\nrates: [1e-6, {low: 5E-7}]\nanswer: 007\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 25))
ALIAS_TOWER = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40))


def read(tmp_path, content, *flags):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_source(path, flags)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # note\r"),
        f"---\n{CLEAN}---\n",
        f"```yaml\n{CLEAN}```\n",
        f"format_version: 1\n{CLEAN}",
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    expected = {"name": "café", "rates": [1e-6, {"low": 5e-7}], "answer": "007"}
    assert inferred(read(tmp_path, content).entries) == expected


def test_scalars_with_no_declared_type():
    text = "[no, 'no', ~, 1_000, -2.5, .inf, '3', !!str 4, 12:30, 2024-01-02, {50256: 1}]"
    expected = [False, "no", None, 1000, -2.5, float("inf"), "3", "4", "12:30", "2024-01-02", {50256: 1}]
    assert inferred(parse_yaml(text)) == expected


def test_a_merge_may_be_overridden():
    text = "base: &base {a: 1, b: 2}\nderived: {<<: *base, b: 3}"
    assert inferred(parse_yaml(text))["derived"] == {"a": 1, "b": 3}


def test_env_is_exported_as_trl_does_and_a_flag_adds_to_it(tmp_path):
    source = read(tmp_path, "env: {A: true, B: 0, C: 007, D: x}", "--env", "{D: y}")
    assert source.env == {"A": "True", "B": "0", "C": "007", "D": "y"}


REFUSED = {
    "'beta' is a duplicate: it is on line 1 and on line 3": "beta: 1\nseed: 2\nbeta: 3",
    "'a' is a duplicate": "outer:\n  a: 1\n  'a': 2",
    "'max-steps' is a duplicate": "max_steps: 1\nmax-steps: 2",
    "line 2 has a tab": "env:\n\tA: 1",
    "line 2 has a no-break space": "env:\n\xa0\xa0seed: 1",
    "line 1 has a no-break space": "seed:\xa01\nbeta: 2",
    "line 2 is not valid YAML": "a: [1\nb: 2",
    "line 1 is not UTF-8": "a: café".encode("cp1252"),
    "control character U.001B": "a: \x1b[31m",
    "second document": "a: 1\n---\nb: 2",
    "plain data": "a: !!python/name:os.getcwd",
    "is a mapping": "- a",
    "is empty": "\n",
    "reads up to 1": "format_version: 2\nkey_of_the_future: 1",
    "format_version must be": "format_version: new",
    "env: expected a mapping": "env: [A]",
    "larger than the limit": "#" * (MAX_BYTES + 1),
    "deeper than the limit": "a: " + "[" * 100_000,
    "line 1 nests deeper": ALIAS_TOWER,
    "limit of 10,000 values": ALIAS_BOMB,
    "256 KiB of text": f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 100}]",
    "limit of 32 levels": "a: &a [*a]",
    "undefined alias": "a: *b",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, message):
    with pytest.raises(InputError, match=f"recipe.yaml: .*{message}"):
        read(tmp_path, REFUSED[message])
