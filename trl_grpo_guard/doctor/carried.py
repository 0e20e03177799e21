"""Carries an audit's open warnings about the rewards into a run that has the same reward code."""

import functools
import inspect
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..monitor.findings import Finding
from ..monitor.records import RunFacts
from ..report.audit_files import stored_audits
from ..report.audit_view import Diagnosis, read_audit
from ..routing.feeds import content_key
from .verifier import judged_functions

_OF_THE_VERDICT_ON_ANSWERS = ("reward.gameable", "reward.rejects_solution")
_DEPTH = 4  # calls or wrappers between a reward function and code that still counts as its own


def with_reward_code(finding: Finding, facts: RunFacts, reward_funcs: Sequence[Any]) -> Finding:
    return replace(finding, evidence=finding.evidence | {"reward_code": _key(finding, facts, reward_funcs)})


def open_warnings(
    output_dir: Path, diagnoses: Iterable[Diagnosis], facts: RunFacts, reward_funcs: Sequence[Any], step: int
) -> list[Finding]:
    """Of the audits stored in the folder and then `diagnoses`. A later one that passed the verifier closes them."""
    stored = []
    for folder in stored_audits(output_dir):
        with suppress(OSError, ValueError):  # An audit that cannot be read is no reason not to train.
            stored.append(read_audit(folder))
    latest: dict[tuple[str, str], Finding] = {}
    for audit in [*stored, *diagnoses]:
        if any(link.name == "hacking" and link.status == "ok" for link in audit.verdict.links):
            latest.clear()
        latest |= {(each.code, each.subject): each for each in audit if "reward_code" in each.evidence}
    return [
        replace(
            each,
            step=step,
            message=f"{each.message} The audit found this, and that reward's code has not changed since.",
            fix=f"{each.fix} If the rows were at fault, a new audit of them clears this.",
            subject=f"{each.subject}, in the audit",
        )
        for each in latest.values()
        if each.is_problem and each.evidence["reward_code"] == _key(each, facts, reward_funcs)
    ]


def _key(finding: Finding, facts: RunFacts, reward_funcs: Sequence[Any]) -> str:
    weights = facts.reward_weights
    if finding.code in _OF_THE_VERDICT_ON_ANSWERS:
        judged = judged_functions(facts)
        parts = [(code_of(reward_funcs[i]), weights[i] if len(judged) > 1 else 1) for i in judged]
    else:
        name = finding.subject.removesuffix(" on a probe")
        parts = [(code_of(reward_funcs[i]), 1) for i, each in enumerate(facts.reward_names) if each == name]
    return f"{content_key(parts) % 2**64:016x}"


def code_of(value: Any, depth: int = _DEPTH) -> Any:
    """Plain data that is equal for equal code, in any process: a function's own, and that of what it calls or wraps.

    Texts, patterns and flags that it refers to count. Numbers and containers outside it do not, as they may be state.
    """
    if isinstance(value, str | bool | re.Pattern):
        return getattr(value, "pattern", value)
    if not depth or isinstance(value, type | ModuleType):
        return None
    if isinstance(value, tuple):
        return [code_of(each, depth - 1) for each in value]
    if hasattr(value, "named_parameters"):  # a reward model
        return getattr(value, "name_or_path", None)
    if isinstance(value, functools.partial):
        return [code_of(value.func, depth), [_given(each, depth) for each in (*value.args, *value.keywords.values())]]
    if inspect.ismethod(value):
        return [code_of(value.__func__, depth), _attributes(value.__self__, depth)]
    if not inspect.isfunction(value):
        methods = vars(type(value)).values() if callable(value) else ()
        return [code_of(each, depth) for each in methods if inspect.isfunction(each)] + _attributes(value, depth)
    held = []
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            held.append(cell.cell_contents)
    names = _names_in(value.__code__)
    held += [value.__globals__[name] for name in names if name in value.__globals__]
    modules = [vars(each) for each in held if isinstance(each, ModuleType)]
    held += [module[name] for module in modules for name in names if inspect.isfunction(module.get(name))]
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    own = [_bytecode(value.__code__), [_given(each, depth) for each in defaults], code_of(tuple(held), depth)]
    return [own, code_of(inspect.unwrap(value), depth)] if hasattr(value, "__wrapped__") else own


def _given(argument: Any, depth: int) -> Any:
    return argument if isinstance(argument, int | float) else code_of(argument, depth - 1)


def _attributes(owner: Any, depth: int) -> list[Any]:
    """The functions that an object holds, and the settings of one that is itself called."""
    kinds = (FunctionType, str, bool) if callable(owner) else FunctionType
    return [code_of(each, depth - 1) for each in getattr(owner, "__dict__", {}).values() if isinstance(each, kinds)]


def _names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return [*code.co_names, *inner]


def _bytecode(code: CodeType) -> list[Any]:
    """Unlike the source, it is there in a notebook or a shell too, and no comment changes it."""
    constants = [
        _bytecode(each)
        if isinstance(each, CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else repr(each)
        for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
