"""Starts the ranks as `trl grpo` does: with torchrun, or with `accelerate launch` for its own arguments."""

import argparse
import os
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

import torch
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command, launch_command_parser
from pydantic import TypeAdapter
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from .messages import EXIT_PROBLEM_FOUND, InputError, naming

_PARSERS = {"torchrun": torchrun.get_args_parser, "accelerate": launch_command_parser}
_NOT_FOR_USERS = ("help", "module", "no_python", "run_path", "env")
# torchrun sets the first for its workers. `accelerate launch` sets the second, also when it starts a single process.
_SET_BY_A_LAUNCHER = ("LOCAL_RANK", "ACCELERATE_DYNAMO_USE_FULLGRAPH")


@cache
def launcher_keys() -> set[str]:
    return {"accelerate_config", *_options("torchrun"), *_options("accelerate")}


def plan_launch(given: dict[str, str], use_cpu: bool) -> list[str] | None:
    """Return the launcher and its arguments, or `None` when this process should do the work itself."""
    if any(name in os.environ for name in _SET_BY_A_LAUNCHER):
        return None
    given = dict(given)
    if "accelerate_config" in given:
        given["config_file"] = _accelerate_config(given.pop("accelerate_config"))
    if use_cpu and "num_processes" in given and "config_file" not in given:
        # With no MPI, `accelerate launch` would start one CPU process, whatever the number.
        given["nproc_per_node"] = given.pop("num_processes")
    for_accelerate = [name for name in given if name not in _options("torchrun")]
    for_torchrun = [name for name in given if name not in _options("accelerate")]
    if for_accelerate and for_torchrun:
        raise InputError(
            f"{for_torchrun[0]} is for torchrun, and {for_accelerate[0]} is for `accelerate launch`. Use one launcher."
        )
    if for_accelerate or (not given and not use_cpu and Path(default_config_file).is_file()):
        return _command("accelerate", given)
    devices = 1 if use_cpu else max(torch.accelerator.device_count(), 1)
    if not given and devices == 1:
        return None
    count = given.setdefault("nproc_per_node", str(devices))
    if count not in ("auto", "cpu", "gpu", "xpu") and not (count.isdecimal() and int(count) > 0):
        raise InputError(f"nproc_per_node: expected a whole number above 0, or auto, cpu or gpu, not {count!r}.")
    return _command("torchrun", given)


def launch(plan: Sequence[str], argv: Sequence[str]) -> int:
    """Run `grpo-guard ARGV` on every rank, and return the exit code of the first that failed."""
    launcher, *words = plan
    parser = _PARSERS[launcher]()
    parser.exit_on_error = False
    run = torchrun.run if launcher == "torchrun" else launch_command
    try:
        with naming(launcher, argparse.ArgumentError, ValueError, ImportError, FileNotFoundError):
            run(parser.parse_args([*words, "--module", "trl_grpo_guard.cli", *argv]))
    # The rank has said what went wrong. The launcher's own traceback would only bury that.
    except ChildFailedError as error:
        return max(error.get_first_failure()[1].exitcode, EXIT_PROBLEM_FOUND)
    except subprocess.CalledProcessError as error:
        return max(error.returncode, EXIT_PROBLEM_FOUND)
    return 0


@cache
def _options(launcher: str) -> dict[str, argparse.Action]:
    actions = _PARSERS[launcher]()._actions
    return {action.dest: action for action in actions if action.option_strings and action.dest not in _NOT_FOR_USERS}


def _command(launcher: str, given: dict[str, str]) -> list[str]:
    words = [launcher]
    for name, value in given.items():
        option = _options(launcher)[name]
        flag = max(option.option_strings, key=len)
        if option.nargs != 0:
            words += [flag, value]
            continue
        try:
            if TypeAdapter(bool).validate_python(value):
                words.append(flag)
        except ValueError:
            raise InputError(f"{name}: expected true or false, not {value!r}.") from None
    return words


def _accelerate_config(name: str) -> str:
    """The path of an accelerate config: a file, or one that TRL ships."""
    shipped = {Path(item.name).stem: item for item in (resources.files("trl") / "accelerate_configs").iterdir()}
    if Path(name).is_file():
        return name
    if name not in shipped:
        raise InputError(f"accelerate_config: {name!r} is no file, nor one of TRL's: {', '.join(sorted(shipped))}.")
    return str(shipped[name])
