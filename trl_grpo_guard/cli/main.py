"""The commands and their arguments. Each imports what it needs when it runs, as importing TRL takes seconds."""

import argparse
import gc
import io
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..monitor.text import printable
from . import messages
from .messages import EXIT_BAD_INPUT, EXIT_PROBLEM_FOUND, InputError, naming, shown

_EXIT_INTERRUPTED = 130
_RECIPE_EPILOG = (
    "Any key of a recipe is also a flag, such as --max_steps 20, and wins over the file. Arguments of torchrun, "
    "such as --nproc_per_node 4, start several ranks."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 2 for bad input, and with 1 for a problem that `doctor` found, a stop, or what `--fail_on` names."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under an ASCII locale, a finding that quotes a prompt must not end the run.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    try:
        options, rest = parser.parse_known_args(argv)
        if options.command in ("train", "doctor"):
            return _run_recipe(options, rest, argv)
        if options.command == "report":  # argparse leaves over the paths that follow a flag.
            options.paths += [word for word in rest if not word.startswith("-")]
            rest = [word for word in rest if word.startswith("-")]
        if rest:
            raise InputError(f"unknown argument {shown(rest[0])}. See --help.")
        if options.command == "report":
            return _report(options)
        if options.command is None:
            parser.print_help()
        else:
            {"dashboard": _dashboard, "demo": _demo}[options.command](options)
        return 0
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except InputError as error:
        messages.print_error(error)
        return EXIT_BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    description = "GRPO training that finds silent failures, names their cause and routes groups by signal."
    parser = argparse.ArgumentParser(prog="grpo-guard", description=description, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)

    train = command("train", "Train from a recipe.", _RECIPE_EPILOG)
    doctor = command("doctor", "Check a recipe's loop, rows and verifier, with no update.", _RECIPE_EPILOG)
    for reader in (train, doctor):
        reader.add_argument("--config", type=Path, metavar="FILE", help="the recipe, in YAML")
        reader.add_argument("--env", metavar="MAPPING", help="environment variables, as in '{WANDB_MODE: online}'")
        reader.add_argument("--keys", action="store_true", help="list every key with its default, and exit")
    train.set_defaults(json=False, rows=None)
    doctor.set_defaults(fail_on=[])
    doctor.add_argument("--rows", metavar="N", help="also audit this many rows, or all, into OUTPUT_DIR/guard/audits")
    doctor.add_argument("--json", action="store_true", help="print the findings and the verdict as JSON")

    report = command("report", "Judge runs, with or without the guard in them, rank them, and write one HTML page.")
    report.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="an output_dir, a log, a notebook, a W&B folder, path or URL, a folder of runs, or an audit. A second run "
        "is laid over the first, and more are ranked",
    )
    report.add_argument("--follow", action="store_true", help="keep the terminal and the page current until it ends")
    for judge in (train, report):
        judge.add_argument(
            "--fail_on", nargs="+", action="extend", default=[], metavar="CODE", help=messages.FAIL_ON_HELP
        )
    report.add_argument("--reward_key", metavar="NAME", help="the column that holds the reward")
    report.add_argument("--json", action="store_true", help="print the findings and the verdict as JSON")

    dashboard = command("dashboard", "Add a workspace for GRPO runs to a W&B project.")
    dashboard.add_argument("--project", required=True, help="the W&B project")
    dashboard.add_argument("--entity", help="its team or user (default: that of your login)")
    dashboard.add_argument("--dry-run", action="store_true", help="print the panels; needs no login")

    demo = command("demo", "Train a tiny support agent with stock TRL and with the guard, on a CPU.")
    demo.add_argument("--output-dir", type=Path, default=Path("runs/demo"), metavar="DIR", help="default: runs/demo")
    demo.add_argument("--steps", type=int, help="optimizer steps of each run")
    demo.add_argument("--seed", type=int, default=0, help="default: 0")
    return parser


def _run_recipe(options: argparse.Namespace, flags: list[str], argv: list[str]) -> int:
    """Run `train` or `doctor`: in this process, or through a launcher that runs the same command on each rank."""
    from .files import read_recipe

    if options.keys:
        from .recipe import describe_keys

        messages.print_listing(describe_keys())
        return 0
    if options.config is None and not flags:
        raise InputError(f"give a recipe: grpo-guard {options.command} --config FILE")
    rows = _row_count(options.rows)
    failing = messages.parse_fail_on(options.fail_on)
    entries, env = read_recipe(options.config, options.env)
    os.environ.update(env)  # Before TRL is imported, as some libraries read their variables only then.
    with messages.stdout_to_stderr() if options.json else nullcontext():
        with _importing_libraries():
            from .launch import launch
            from .report import print_diagnosis
            from .train import check_recipe, doctor, train

        recipe, plan = check_recipe(options.config, entries, flags, trains=options.command == "train")
        found = doctor(recipe, rows) if options.command == "doctor" and plan is None else None
    if plan is not None:
        return launch(plan, argv)
    if options.command == "train":
        return train(recipe, failing)
    if found is None:  # The first rank reports.
        return 0
    table = (found.audit or {}).get("table_file")
    how_to_see_it = f"As a page: grpo-guard report {shlex.quote(str(Path(table).parent))}" if table else ""
    print_diagnosis(found, options.json, how_to_see_it)
    return 0 if found.healthy else EXIT_PROBLEM_FOUND


@contextmanager
def _importing_libraries() -> Iterator[None]:
    """Keep the garbage collector off them. It would walk them as they load, at each start of training and at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _row_count(given: str | None) -> int | str | None:
    if given is None or given == "all":
        return given
    if not given.isdecimal() or int(given) == 0:
        raise InputError(f"--rows: expected a whole number above 0, or all, not {shown(given)}.")
    return int(given)


def _report(options: argparse.Namespace) -> int:
    from .report import Report

    if not options.paths:  # In `--fail_on error PATH`, argparse takes the path for a name.
        raise InputError("give a run first: grpo-guard report PATH [--fail_on CODE ...]")
    fail_on = messages.parse_fail_on(options.fail_on)
    return Report(options.paths, options.reward_key, options.json, fail_on, options.follow).run()


def _dashboard(options: argparse.Namespace) -> None:
    from ..report.workspace import build_workspace, describe, save_workspace

    with naming("dashboard", ValueError):
        workspace = build_workspace(options.entity, options.project)
        if options.dry_run:
            messages.print_listing(describe(workspace))
        else:
            print(printable(f"Workspace: {save_workspace(workspace)}"))


def _demo(options: argparse.Namespace) -> None:
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps: expected a number above 0, not {options.steps}.")
    if not 0 <= options.seed < 2**32:
        raise InputError(f"--seed: expected a number from 0 to {2**32 - 1}, not {options.seed}.")
    with naming("--output-dir", OSError):
        options.output_dir.mkdir(parents=True, exist_ok=True)
    with _importing_libraries():
        from ..demo.run import run_demo

    run_demo(options.output_dir, options.steps, options.seed)
