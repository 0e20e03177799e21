"""Reward functions for GSM8K-style answers, and guardrails that wrap any verifier."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from .monitor.errors import InputError
from .retrying import Retrier, as_list, keeping_failures
from .stats.final_numbers import NUMBER, final_number

__all__ = ["cap_reward", "clamp_reward", "gsm8k_accuracy", "gsm8k_format", "resilient"]


def gsm8k_accuracy(completions: Sequence[Any], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 when the completion's final number equals that of the `answer` column, else 0.

    The final number is that of the last `#### NUMBER` or `\\boxed{...}`, or else the last in the text. A row whose
    answer is not one number is left unscored. For symbolic answers, use `trl.rewards.accuracy_reward`.
    """
    pairs = zip(completions, map(_wanted, answer), strict=True)
    return [None if wanted is None else float(final_number(_text(given)) == wanted) for given, wanted in pairs]


def gsm8k_format(completions: Sequence[Any], **kwargs: Any) -> list[float]:
    """1 when the completion has one `####`, and only a number after it, else 0."""
    parts = [_text(completion).split("####") for completion in completions]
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
        if verdict != verdict:
            return math.nan
        return min(float(reward), cap) if verdict else float(reward)

    def limit_all(rewards: Sequence[Any], verdicts: Sequence[Any]) -> list[Any]:
        if len(verdicts) != len(rewards):
            raise InputError(
                f"The rule {_name(broken)!r} returned {len(verdicts)} values for the {len(rewards)} rewards of "
                f"{_name(reward_func)!r}. It must return one for each completion."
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
    if timeout is not None and (
        isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e9
    ):
        raise InputError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
        raise InputError(f"retries must be a whole number of at least 0, not {retries!r}.")
    retrier = Retrier(reward_func, _name(reward_func), timeout, retries)

    def call(*args: Any, **kwargs: Any) -> list[Any]:
        return retrier.call(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> list[Any]:
        return await retrier.call_async(*args, **kwargs)

    return _named_as(call_async if _is_async(reward_func) else call, [reward_func])


def _text(completion: Any) -> str:
    """A plain completion, or the model's last message. A tool's reply is not the model's answer."""
    if isinstance(completion, str):
        return completion
    said = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _wanted(answer: Any) -> Decimal | None:
    return final_number(f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer))  # 1e-05 in full


def _is_scored(reward: Any) -> bool:
    return reward is not None and math.isfinite(reward)


def _wrap(combine: Callable[..., list[Any]], *funcs: Callable[..., Any]) -> Callable[..., Any]:
    """A reward function with the name of the first of `funcs`, which is async when any of them is."""
    for func in funcs:
        if not callable(func):
            raise InputError(f"A guardrail wraps functions, and {func!r} is not one.")

    def call(*args: Any, **kwargs: Any) -> list[Any]:
        results = [as_list(func(*args, **kwargs)) for func in funcs]
        return keeping_failures(combine(*results), *results)

    async def call_async(*args: Any, **kwargs: Any) -> list[Any]:
        async def result_of(func: Callable[..., Any]) -> list[Any]:
            result = func(*args, **kwargs)
            return as_list(await result if inspect.isawaitable(result) else result)

        results = await asyncio.gather(*map(result_of, funcs))
        return keeping_failures(combine(*results), *results)

    return _named_as(call_async if any(map(_is_async, funcs)) else call, funcs)


def _named_as(wrapper: Any, funcs: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    wrapper.__name__ = wrapper.__qualname__ = _name(funcs[0])
    wrapper.__doc__ = _without_partial(funcs[0]).__doc__
    wrapper.__signature__ = _joint_signature(funcs)
    return wrapper


def _joint_signature(funcs: Sequence[Callable[..., Any]]) -> inspect.Signature:
    """Names what any of `funcs` reads, so that a recipe's columns are checked through a guardrail too."""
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


def _name(func: Callable[..., Any]) -> str:
    func = _without_partial(func)
    return getattr(func, "__name__", type(func).__name__)


def _is_async(func: Callable[..., Any]) -> bool:
    func = _without_partial(func)
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)
