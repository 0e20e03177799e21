"""A real offline W&B run, read back from its transaction log."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import wandb
from wandb.sdk.lib.module import unset_globals


@contextmanager
def private_wandb(folder, **environment):
    """Keep everything that W&B writes under `folder`, and end its service afterwards."""
    wandb.teardown()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            (folder / name.lower()).mkdir(parents=True)
            patch.setenv(name, str(folder / name.lower()))
        patch.setenv("NETRC", str(folder / "netrc"))
        patch.delenv("WANDB_API_KEY", raising=False)
        quiet = {"WANDB_SILENT": "true", "WANDB_CONSOLE": "off", "WANDB_ERROR_REPORTING": "false"}
        for name, value in {**quiet, **environment}.items():
            patch.setenv(name, value)
        try:
            yield
        finally:
            # One test ends the service on purpose, and W&B then leaves its dead run in place.
            with suppress(ConnectionError):
                wandb.teardown()
            unset_globals()


def inspected(folder):
    """The records of a run's file. The oldest W&B writes the same files, but has no command that reads them."""
    command = ["leet", "inspect", "--json", str(folder)]
    if "WANDB_READER" in os.environ:
        printed = subprocess.check_output([os.environ["WANDB_READER"], *command])
    else:
        printed = _output_of_wandb(command)
    return list(map(json.loads, printed.splitlines()))


def _output_of_wandb(command):
    """Run W&B's command in this process, which has imported it already. Its Go program writes to our stdout."""
    from wandb.cli.leet import leet

    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)
        try:
            leet.main(command[1:])
        except SystemExit as ending:
            assert not ending.code
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        output.seek(0)
        return output.read()


class Logged:
    """Finishes the active run, and holds what it logged."""

    def __init__(self):
        self.files = Path(wandb.run.dir)
        wandb.finish()
        records = inspected(self.files.parent)
        self.history = [record["history"]["item"] for record in records if record["type"] == "history"]
        self.alerts = [record["alert"] for record in records if record["type"] == "alert"]
        updates = [record["summary"].get("update", {}) for record in records if record["type"] == "summary"]
        self.summary = {key: value for update in updates for key, value in update.items()}
        self.keys = {key.removesuffix("._type") for row in self.history for key in row}

    def values(self, key):
        return [row[key] for row in self.history if key in row]

    def media(self, key):
        return [(self.files / path).read_text(encoding="utf-8") for path in self.values(f"{key}.path")]

    def tables(self, key):
        tables = map(json.loads, self.media(key))
        return [[dict(zip(table["columns"], row, strict=True)) for row in table["data"]] for table in tables]

    def everything(self):
        """The run's files and staged artifacts, which are all that a sync uploads."""
        root = self.files.parents[3]
        return b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())
