"""Reward functions for GSM8K-style answers, and guardrails that wrap any verifier.

The final number is read here, as math-verify does not know GSM8K's `####`, and needs a process of its own to be safe
from answers that never simplify.
"""

import asyncio
import functools
import inspect
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from decimal import Decimal
from typing import Any

from .monitor.errors import InputError
from .monitor.text import private, warn

__all__ = ["cap_reward", "clamp_reward", "gsm8k_accuracy", "gsm8k_format", "resilient"]

# TRL passes these to each reward function, beside the columns.
REWARD_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MARK = re.compile(r"####\s*(?P<line>.+)|<answer>(?P<tagged>(?s:(?!</?answer>).)+)</answer>|\\boxed\{")
# A minus that follows a digit, a letter or a bracket subtracts, and a comma groups only before three digits.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−]\\?\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>\d+))?"
)
# A date, a time, a version or a telephone number is one value, and none of its parts is an answer.
DATE_OR_CODE = re.compile(r"\d+(?:[-/:.T]\d+){2,}|\d+:\d\d\b|\b\d\d? [A-Z][a-z]+ \d{4}\b|\b[A-Z][a-z]+ \d\d?, \d{4}\b")
_LATEX_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[,;: ]|[\u2009\u202f])(?=\d{3}(?!\d))")
_LATEX_FRACTION = re.compile(
    r"(?:(?<![\d.])(?P<whole>\d{1,9}) ?)?\\[dt]?frac ?"
    r"(?:\{ ?(?P<minus>-?)(?P<above>\d{1,30}) ?\} ?\{ ?(?P<below>\d{1,30}) ?\}|(?P<pair>\d\d))"
)
_UNIT = re.compile(r"\\(?:text|mathrm|mbox)\w* ?\{[^{}]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?")
_NOT_PLAIN = re.compile(r"\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan)(?![a-z])|[√π^]|\d!")
# Headings start with it too, so it marks an answer only where a number, or the word for one, comes next.
_HASHES = re.compile(r"(?<!#)####(?:[\s*:]|(?:the )?(?:final )?answer(?: is)?)*+(?=[\\$€£(\[<−-]{0,4}\.?\d)(.*)", re.I)
_HEADING = re.compile(r"^ *#+ +\**(?:\d+[.):]\** +\S.*(?=\n\s*\S)|(?:step|part|case|method) +\d+)", re.I | re.M)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_MOST_MARKS, _LONGEST_BOX = 8, 2000  # A completion stuck in a loop may open thousands of boxes.

logger = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0  # seconds


def gsm8k_accuracy(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 when the completion's final number equals that of the `answer` column, else 0.

    The final number is that of the last `#### NUMBER` or `\\boxed{...}`, or else the last in the text. A row whose
    answer is not one number is left unscored. For symbolic answers, use `trl.rewards.accuracy_reward`.
    """
    rewards: list[float | None] = []
    for completion, reference in zip(completions, map(_reference_number, answer), strict=True):
        rewards.append(None if reference is None else float(final_number(_last_reply(completion)) == reference))
    return rewards


def gsm8k_format(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 when the completion has one `####`, and only a number after it, else 0."""
    parts = [_last_reply(completion).split("####") for completion in completions]
    return [float(len(part) == 2 and NUMBER.fullmatch(part[1].strip()) is not None) for part in parts]


def clamp_reward(reward_func: Callable[..., Any], low: float = 0.0, high: float = 1.0) -> Callable[..., Any]:
    """Keep the rewards of `reward_func` between `low` and `high`.

    `None` and non-finite rewards pass unchanged, so that a broken verifier is reported rather than paid in full.
    """
    if not low <= high:
        raise InputError(f"clamp_reward needs low <= high, but got low={low} and high={high}.")

    def clamp(rewards: Sequence[Any]) -> list[Any]:
        return [min(max(float(reward), low), high) if _is_scored(reward) else reward for reward in rewards]

    return _wrap(clamp, reward_func)


def cap_reward(reward_func: Callable[..., Any], broken: Callable[..., Any], cap: float = 0.0) -> Callable[..., Any]:
    """Pay at most `cap` for a completion that breaks a rule.

    `broken` is called like a reward function, and returns a true value for each completion that breaks the rule.
    `None` and non-finite rewards pass unchanged, and a NaN from `broken` makes the reward NaN.
    """
    if not math.isfinite(cap):
        raise InputError(f"cap_reward needs a finite cap, not {cap}.")

    def limit(reward: Any, verdict: Any) -> Any:
        if not _is_scored(reward):
            return reward
        if verdict != verdict:  # NaN, of any type
            return math.nan
        return min(float(reward), cap) if verdict else float(reward)

    def limit_all(rewards: Sequence[Any], verdicts: Sequence[Any]) -> list[Any]:
        if len(verdicts) != len(rewards):
            raise InputError(
                f"The rule {name_of(broken)!r} returned {len(verdicts)} values for the {len(rewards)} rewards of "
                f"{name_of(reward_func)!r}. It must return one for each completion."
            )
        return list(map(limit, rewards, verdicts))

    return _wrap(limit_all, reward_func, broken)


def resilient(reward_func: Callable[..., Any], timeout: float | None = 300, retries: int = 2) -> Callable[..., Any]:
    """`reward_func` with a timeout and retries, for a judge that can fail. It may be sync or async.

    A call that raises, is late or returns NaN is made again, after a short pause. What still fails is `None`, and the
    guard leaves those rollouts out of training. Their share is logged as `rewards/NAME/failed`.

    Args:
        timeout: Seconds for one call, on a whole batch. A sync function is then called in a thread, and one that is
            late runs on until it returns. With `None` there is no limit, and no thread.
        retries: How often to call again.
    """
    if not callable(reward_func) or isinstance(reward_func, type) or hasattr(reward_func, "state_dict"):
        raise InputError(f"resilient wraps a reward function, and {reward_func!r:.100} is not one.")
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout < 1e9):
        raise InputError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
        raise InputError(f"retries must be a whole number of at least 0, not {retries!r}.")
    name = name_of(reward_func)
    reported: set[type] = set()

    def call(*args: Any, **kwargs: Any) -> list[Any]:
        scores = _all_failed(args, kwargs)
        for pause in _pauses(scores, retries):
            time.sleep(pause)
            try:
                scores.fill(_in_time(lambda: Scores(reward_func(*args, **kwargs)), timeout))
            except Exception as error:
                _report_once(name, error, reported)
        return _logged(name, scores, kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> list[Any]:
        scores = _all_failed(args, kwargs)
        for pause in _pauses(scores, retries):
            await asyncio.sleep(pause)
            try:
                scores.fill(Scores(await asyncio.wait_for(reward_func(*args, **kwargs), timeout)))
            except Exception as error:
                _report_once(name, error, reported)
        return _logged(name, scores, kwargs)

    return _named_as(call_async if is_async(reward_func) else call, [reward_func])


def _last_reply(completion: Any) -> str:
    """Return a plain completion, or the model's last message. A tool's reply is not the model's answer."""
    if isinstance(completion, str):
        return completion
    said = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _reference_number(answer: Any) -> Decimal | None:
    if isinstance(answer, float):
        answer = f"{Decimal(str(answer)):f}"  # 1e-05 in full
    return final_number(str(answer))


def _is_scored(reward: Any) -> bool:
    return reward is not None and math.isfinite(reward)


def _wrap(combine: Callable[..., list[Any]], *funcs: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reward function that combines the results of `funcs`. It is async if any of them is."""
    for func in funcs:
        if not callable(func):
            raise InputError(f"A guardrail wraps functions, and {func!r} is not one.")

    def combined(results: Sequence[Scores]) -> list[Any]:
        rewards = combine(*results)
        failed = [any(row) for row in zip(*(each.failed for each in results), strict=True)]
        return Scores(rewards, failed) if any(failed) else rewards

    def call(*args: Any, **kwargs: Any) -> list[Any]:
        return combined([Scores(func(*args, **kwargs)) for func in funcs])

    async def call_async(*args: Any, **kwargs: Any) -> list[Any]:
        async def result_of(func: Callable[..., Any]) -> Scores:
            result = func(*args, **kwargs)
            return Scores(await result if inspect.isawaitable(result) else result)

        return combined(await asyncio.gather(*map(result_of, funcs)))

    return _named_as(call_async if any(map(is_async, funcs)) else call, funcs)


def _named_as(wrapper: Any, funcs: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    wrapper.__name__ = wrapper.__qualname__ = name_of(funcs[0])
    wrapper.__doc__ = _without_partial(funcs[0]).__doc__
    wrapper.__signature__ = _joint_signature(funcs)
    return wrapper


def _joint_signature(funcs: Sequence[Callable[..., Any]]) -> inspect.Signature:
    """Name all that any of `funcs` reads, so that a recipe's columns are checked through a guardrail too."""
    named: dict[str, inspect.Parameter] = {}
    for func in funcs:
        for name, parameter in inspect.signature(func).parameters.items():
            by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if by_keyword and (name not in named or parameter.default is parameter.empty):
                named[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
    named["kwargs"] = inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
    return inspect.Signature(list(named.values()))


def _without_partial(func: Any) -> Any:
    return _without_partial(func.func) if isinstance(func, functools.partial) else func


def name_of(func: Callable[..., Any]) -> str:
    """As TRL names a reward."""
    func = _without_partial(func)
    return getattr(func, "__name__", type(func).__name__)


def is_async(func: Callable[..., Any]) -> bool:
    func = _without_partial(func)
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


def final_number(text: str) -> Decimal | None:
    """Return the number of the last `####` or box, or else the last in the text. None if the answer is not one."""
    text = _HEADING.sub("", _without_latex_numbers(text))
    marks = [*_HASHES.finditer(text), *_BOX.finditer(text)]
    for mark in sorted(marks, key=re.Match.start, reverse=True)[:_MOST_MARKS]:
        is_box = mark.re is _BOX
        answer = up_to_the_brace(text[mark.end() : mark.end() + _LONGEST_BOX]) if is_box else mark[1]
        answer = answer.rpartition("=")[2]
        answer = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", answer)  # 1 000
        without_units = _UNIT.sub(" ", answer)
        if NUMBER.search(without_units):
            answer = without_units
        numbers = list(NUMBER.finditer(answer))
        if not numbers:
            continue
        if is_box and (len(numbers) > 1 or _NOT_PLAIN.search(answer)):
            return None
        return _value(numbers[0])
    numbers = list(NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def numbers_in_text(text: str) -> list[Decimal]:
    """Return each number in a text. A quotient also counts as its two parts."""
    text = _without_latex_numbers(text)
    numbers = [*NUMBER.finditer(text), *NUMBER.finditer(text.replace("/", " "))]
    return [value for value in map(_value, numbers) if value is not None]


def _without_latex_numbers(text: str) -> str:
    return _LATEX_FRACTION.sub(_as_quotient, _LATEX_GROUPING.sub(",", text))


def parameters_of(function: Any, follow_wrapped: bool = True) -> Mapping[str, inspect.Parameter] | None:
    """Return the function's parameters by name, or `None` if Python cannot tell them."""
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped).parameters
    except (TypeError, ValueError):
        return None


def marked_answer(text: str) -> str | None:
    """Return what the last `####`, `<answer>` or `\\boxed{}` marks, or `None` if nothing is marked."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    last = marks[-1]
    inner = last["line"] or last["tagged"] or last[0] + text[last.end() :]
    _, box, rest = inner.rpartition("\\boxed{")
    if not box:
        return inner.strip() or None
    boxed = up_to_the_brace(rest)
    if boxed == rest:  # It was cut off.
        return None
    return boxed.strip() or None


def up_to_the_brace(text: str) -> str:
    """Return what precedes the first brace that `text` closes without having opened it, or else all of it."""
    depth = 0
    for place, character in enumerate(text):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth < 0:
            return text[:place]
    return text


def _as_quotient(fraction: re.Match[str]) -> str:
    above, below = map(int, fraction["pair"] or (fraction["above"], fraction["below"]))
    return f"{fraction['minus'] or ''}{int(fraction['whole'] or 0) * below + above}/{below}"


def _value(number: re.Match[str]) -> Decimal | None:
    divisor = Decimal(number["divisor"] or 1)
    if not divisor:
        return None
    value = Decimal(("-" if number["minus"] else "") + number["digits"].replace(",", ""))
    return value if divisor == 1 else value / divisor


class Scores(list[Any]):
    """Rewards, of which those that `failed` are `None`. Any trainer reads them as a plain list."""

    def __init__(self, rewards: Iterable[Any], failed: Sequence[bool] = ()) -> None:
        super().__init__(rewards)
        if isinstance(rewards, Scores) and not failed:
            failed = rewards.failed
        self.failed: list[bool] = list(failed) or [False] * len(self)
        for row, has_failed in enumerate(self.failed):
            if has_failed:
                self[row] = None

    def fill(self, returned: "Scores") -> None:
        """Fill in the rows that had failed. NaN and inf are no answer, but `None` is: the function does not apply."""
        if len(returned) != len(self):
            raise ValueError(f"it returned {len(returned)} rewards for {len(self)} completions")
        for row, reward in enumerate(returned):
            if self.failed[row] and not returned.failed[row] and (reward is None or math.isfinite(reward)):
                self[row] = reward
                self.failed[row] = False


def _pauses(scores: Scores, retries: int) -> Iterator[float]:
    """Yield the seconds to wait before each attempt, for as long as any row has no answer."""
    pause = 0.0
    for _ in range(retries + 1):
        if not any(scores.failed):
            return
        yield pause
        pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)


def _in_time(work: Callable[[], Scores], timeout: float | None) -> Scores:
    """Python cannot end a call, so one that is late is left behind in a thread that will not hold up the exit."""
    if timeout is None:
        return work()
    outcome: futures.Future[Scores] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(timeout)


def _report_once(name: str, error: Exception, reported: set[type]) -> None:
    if type(error) in reported:
        return
    reported.add(type(error))
    message = "no answer in time" if isinstance(error, TimeoutError) else ""
    if str(error):
        message = private(str(error)[:300])  # It may quote the prompt.
    detail = f"{type(error).__name__}: {message}".removesuffix(": ")
    warn(logger, f"The reward {name!r} failed ({detail}). Later errors of this type are only counted.")


def _logged(name: str, scores: Scores, kwargs: dict[str, Any]) -> Scores:
    if scores and kwargs.get("log_metric"):
        kwargs["log_metric"](f"rewards/{name}/failed", sum(scores.failed) / len(scores))
    return scores


def _all_failed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scores:
    """Return failed scores, as many as the call has rows."""
    by_name = [kwargs[name] for name in ("completions", "prompts", "completion_ids") if name in kwargs]
    rows = next(iter([*by_name, *args]), None)
    if rows is None:
        raise TypeError("A reward function is called with completions.")
    return Scores([None] * len(rows), failed=[True] * len(rows))
