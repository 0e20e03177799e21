"""Marked text is put wherever a user's data can be, and then searched for in all that would leave the machine."""

import os
import pty
import select

import pytest
from pathspec import GitIgnoreSpec

from tests.support.processes import start_on_a_terminal
from tests.support.tiny import train
from tests.trainer.private_run import MARKS, private_options
from trl_grpo_guard import GuardCallback, read_run

pytestmark = [
    pytest.mark.xdist_group("processes"),
    pytest.mark.tiny(share_prefixes=False, max_completion_length=3, num_hidden_layers=1),
]


def marks_in(paths):
    """By the name of each file that has any. The marked completion is a word of the tokenizer."""
    found = {
        path.name: [mark for mark in MARKS if mark.encode() in path.read_bytes()]
        for path in paths
        if path.is_file() and path.name != "tokenizer.json"
    }
    return {name: marks for name, marks in found.items() if marks}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """On a terminal, with W&B's own defaults. It returns the folder, and what the terminal showed."""
    root = tmp_path_factory.mktemp("private")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TRL_GRPO_GUARD_STRICT": "0"}
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        environment[name] = str(root / "wandb")
    (root / "wandb").mkdir()
    ours, theirs = pty.openpty()
    process = start_on_a_terminal(
        "tests.trainer.private_run", root, terminal=os.ttyname(theirs), environment=environment
    )
    shown = b""
    while ours in select.select([ours, process.sentinel], [], [])[0]:
        shown += os.read(ours, 65536)
    process.join()
    os.close(ours)
    os.close(theirs)
    assert process.exitcode == 0, shown.decode()[-4000:]
    return root, shown.decode()


def test_wandb_gets_no_text_by_any_road(run):
    sent = list((run[0] / "wandb").rglob("*"))
    console = b"".join(path.read_bytes() for path in sent if path.suffix == ".wandb" or path.name == "output.log")
    assert all(
        said in console
        for said in (b"Guard verdict", b"path.blocked", b"reward.constant", b"The reward 'judge' failed")
    )
    assert marks_in(sent) == {}


def test_the_user_still_sees_it_on_the_terminal_and_the_page(run):
    root, shown = run
    page = "".join(read_run(root / name).report().read_text() for name in ("run", "run/plain/run"))
    for mark in ("MARKEDPROMPT", "MARKEDTASK", "MARKEDCUSTOMER"):
        assert mark in shown and mark in page


def test_no_checkpoint_holds_it(run):
    assert (run[0] / "run/checkpoint-12/guard_state.json").is_file()
    assert marks_in(run[0].glob("run/*checkpoint-*/*")) == {}


def test_an_error_that_quotes_a_row_shows_it_only_where_no_tracker_listens(tmp_path, monkeypatch):
    options = private_options() | {"stage_func": lambda row: row["prompt"], "max_steps": 3}
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    with pytest.raises(ValueError, match="MARKEDPROMPT"):
        train(tmp_path, **options)
    monkeypatch.setenv("WANDB_SERVICE", "as W&B sets it for its run")
    with pytest.raises(ValueError, match=r"but gave ‹[0-9a-f]+› for row"):
        train(tmp_path, **options)


def uploaded(folder):
    """As the Hub chooses them, by the `.gitignore` at the root of the upload alone."""
    ignored = GitIgnoreSpec.from_lines((folder / ".gitignore").read_text().splitlines())
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    return [folder / name for name in names if not ignored.match_file(name)]


def test_an_upload_of_the_output_folder_leaves_it_out(run):
    folder = run[0] / "run"
    read_run(folder).report()
    assert folder / "model.safetensors" in uploaded(folder) and marks_in(folder.rglob("*"))
    assert marks_in(uploaded(folder)) == {}


@pytest.mark.parametrize("by_callback", [False, True])
def test_so_does_an_upload_of_a_folder_above_it_that_we_train_in(tmp_path, by_callback):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.gitignore").write_text("/guard/\nmine")  # as the last release and the user left it
    train(tmp_path / "run/trial", **private_options() | {"max_steps": 1})
    train(tmp_path, stock=by_callback, callbacks=[GuardCallback()] if by_callback else [], max_steps=1)
    assert marks_in(tmp_path.rglob("*")) and marks_in(uploaded(tmp_path / "run")) == {}
    assert "mine" in (tmp_path / "run/.gitignore").read_text().splitlines()
