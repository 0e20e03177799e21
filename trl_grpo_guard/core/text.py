"""Keeps users' and models' text from acting as anything but text."""

import re

# Control characters drive a terminal, and direction marks reorder what is shown around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def for_chat(text: str) -> str:
    """Alerts are relayed to Slack and by mail, where `<...>` is a link, a mention or a tag."""
    return re.sub(r"<(?=\S)", "< ", printable(text))


def printable(text: str) -> str:
    """Return `text` with each control character written out as its escape."""
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)
