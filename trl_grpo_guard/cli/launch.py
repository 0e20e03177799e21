"""Starts the ranks as `trl grpo` does: with torchrun, or with `accelerate launch` for its own arguments."""

import argparse
import os
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NoReturn

import torch
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..settings import did_you_mean
from .errors import EXIT_PROBLEM_FOUND, InputError, naming
from .files.scalars import BOOLEANS

_MODULE = "trl_grpo_guard.cli"
_NOT_FOR_USERS = ("help", "module", "no_python", "run_path", "env")

# torchrun sets the first for its workers. `accelerate launch` sets the second, also when it starts a single process.
_SET_BY_A_LAUNCHER = ("LOCAL_RANK", "ACCELERATE_DYNAMO_USE_FULLGRAPH")


@cache
def launcher_keys() -> frozenset[str]:
    return frozenset({"accelerate_config", *_options(torchrun.get_args_parser()), *_options(launch_command_parser())})


def plan_launch(given: dict[str, list[str]], use_cpu: bool) -> list[str] | None:
    """The launcher and its arguments, or `None` when this process should do the work itself."""
    if any(name in os.environ for name in _SET_BY_A_LAUNCHER):
        return None
    given = dict(given)
    if "accelerate_config" in given:
        with naming("accelerate_config"):
            given["config_file"] = [_accelerate_config(" ".join(given.pop("accelerate_config")))]
    if use_cpu and "num_processes" in given and "config_file" not in given:
        # With no MPI, `accelerate launch` would start one CPU process, whatever the number.
        given["nproc_per_node"] = given.pop("num_processes")
    has_default_file = not given and not use_cpu and Path(default_config_file).is_file()
    if has_default_file or given.keys() - _options(torchrun.get_args_parser()).keys():
        return ["accelerate", *_words(given, launch_command_parser())]
    devices = 1 if use_cpu else max(torch.accelerator.device_count(), 1)
    if not given and devices == 1:
        return None
    given.setdefault("nproc_per_node", [str(devices)])
    _require_process_count(given["nproc_per_node"])
    return ["torchrun", *_words(given, torchrun.get_args_parser())]


def launch(plan: Sequence[str], argv: Sequence[str]) -> int:
    """Run `grpo-guard ARGV` on every rank, and return the exit code of the first that failed."""
    launcher, *words = plan
    parser = torchrun.get_args_parser() if launcher == "torchrun" else launch_command_parser()

    def refuse(message: str) -> NoReturn:
        raise InputError(f"{launcher}: {message}")

    parser.error = refuse  # type: ignore[method-assign]
    options = parser.parse_args([*words, "--module", _MODULE, *argv])
    try:
        with naming(launcher, ValueError, ImportError, FileNotFoundError):
            torchrun.run(options) if launcher == "torchrun" else launch_command(options)
    # The rank has said what went wrong. The launcher's own traceback would only bury that.
    except ChildFailedError as error:
        return max(error.get_first_failure()[1].exitcode, EXIT_PROBLEM_FOUND)
    except subprocess.CalledProcessError as error:
        return max(error.returncode, EXIT_PROBLEM_FOUND)
    return 0


def _options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {
        action.dest: action for action in parser._actions if action.option_strings and action.dest not in _NOT_FOR_USERS
    }


def _words(given: dict[str, list[str]], parser: argparse.ArgumentParser) -> list[str]:
    options, words = _options(parser), []
    for name, values in given.items():
        if name not in options:
            other = next(key for key in given if key not in _options(torchrun.get_args_parser()))
            raise InputError(f"{name} is for torchrun, and {other} is for `accelerate launch`. Use one launcher.")
        flag = max(options[name].option_strings, key=len)
        if options[name].nargs != 0:
            words += [flag, *values]
        elif (switched_on := BOOLEANS.get(" ".join(values).lower() or "true")) is None:
            raise InputError(f"{name}: expected true or false, not {' '.join(values)!r}.")
        elif switched_on:
            words.append(flag)
    return words


def _require_process_count(words: list[str]) -> None:
    count = " ".join(words)
    if count not in ("auto", "cpu", "gpu", "xpu") and not (count.isdecimal() and int(count) > 0):
        raise InputError(f"nproc_per_node: expected a whole number above 0, or auto, cpu or gpu, not {count!r}.")


def _accelerate_config(name: str) -> str:
    shipped = {
        item.name.removesuffix(".yaml"): item for item in (resources.files("trl") / "accelerate_configs").iterdir()
    }
    if Path(name).is_file():
        return name
    if name not in shipped:
        known = sorted(shipped)
        raise InputError(f"{name!r} is no file, nor one of TRL's: {', '.join(known)}.{did_you_mean(name, known)}")
    return str(shipped[name])
