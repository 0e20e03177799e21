"""Finds the number that a worked answer ends in, as GSM8K marks it or as models box it.

math-verify does not know GSM8K's `####`, and needs a process of its own to be safe from answers that never simplify.
"""

import re
from decimal import Decimal
from itertools import accumulate

# A minus that follows a digit, a letter or a bracket subtracts, and a comma groups only before three digits.
NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-−]\\?\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>\d+))?"
)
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


def final_number(text: str) -> Decimal | None:
    """That of the last `####` or box, or else the last in the text. `None` where the answer is not one number."""
    text = _HEADING.sub("", _LATEX_FRACTION.sub(_as_quotient, _LATEX_GROUPING.sub(",", text)))
    marks = [*_HASHES.finditer(text), *_BOX.finditer(text)]
    for mark in sorted(marks, key=re.Match.start, reverse=True)[:_MOST_MARKS]:
        is_box = mark.re is _BOX
        answer = (_up_to_the_brace(text[mark.end() : mark.end() + _LONGEST_BOX]) if is_box else mark[1]).rpartition(
            "="
        )[2]
        answer = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", answer)
        if NUMBER.search(without_units := _UNIT.sub(" ", answer)):
            answer = without_units
        if numbers := list(NUMBER.finditer(answer)):
            return None if is_box and (len(numbers) > 1 or _NOT_PLAIN.search(answer)) else _value(numbers[0])
    numbers = list(NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def numbers_in_text(text: str) -> list[Decimal]:
    """Each number in it. A quotient also counts as its two parts."""
    text = _LATEX_FRACTION.sub(_as_quotient, _LATEX_GROUPING.sub(",", text))
    numbers = [*NUMBER.finditer(text), *NUMBER.finditer(text.replace("/", " "))]
    return [value for value in map(_value, numbers) if value is not None]


def _up_to_the_brace(text: str) -> str:
    depths = accumulate((character == "{") - (character == "}") for character in text)
    return text[: next((place for place, depth in enumerate(depths) if depth < 0), len(text))]


def _as_quotient(fraction: re.Match[str]) -> str:
    above, below = map(int, fraction["pair"] or (fraction["above"], fraction["below"]))
    return f"{fraction['minus'] or ''}{int(fraction['whole'] or 0) * below + above}/{below}"


def _value(number: re.Match[str]) -> Decimal | None:
    if not (divisor := Decimal(number["divisor"] or 1)):
        return None
    value = Decimal(("-" if number["minus"] else "") + number["digits"].replace(",", ""))
    return value if divisor == 1 else value / divisor
