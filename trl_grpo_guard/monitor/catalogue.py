"""Reads `catalogue.yaml`, which holds every built-in code with its wording, and writes `docs/findings.md` from it.

The file lists the codes under their links, in the order of the chain of diagnosis. An entry has:

- `means`, and where they apply `needs` and `severity` (by default a warning). These make its row in the manual.
- `message`, `summary`, `fix` and `subject`: templates for `str.format`, which `findings.make_finding` fills in.
- `settings`: the guard's own settings that the fix names.
- Any other key is a phrase, which the templates can use as they use a value.
- `cases`: variants, each of which replaces some of those keys. One that replaces `fix` lists its own `settings`.

The `phrases` and `cases` of a link are shared by all of its codes, and the `phrases` at the top by all links.
"""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

# The loader in C is ten times as quick, and every command reads this file.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CATALOGUE = yaml.load(Path(__file__).with_name("catalogue.yaml").read_bytes(), _LOADER)
_INTRO = _CATALOGUE.pop("intro")
_PHRASES = _CATALOGUE.pop("phrases")
_DEFAULTS = {"severity": "warning", "needs": "", "summary": "", "fix": "", "subject": "", "settings": []}

CODES_BY_LINK = {link: tuple(key for key in section if "." in key) for link, section in _CATALOGUE.items()}
CODES = tuple(code for codes in CODES_BY_LINK.values() for code in codes)
_LINK_OF_CODE = {code: link for link, codes in CODES_BY_LINK.items() for code in codes}


def link_of(code: str) -> str:
    """The link of the verdict that a code belongs to. A user's own codes belong to "custom"."""
    return _LINK_OF_CODE.get(code, "custom")


def cases_of(code: str) -> dict[str, dict[str, Any]]:
    section = _CATALOGUE[_LINK_OF_CODE[code]]
    return section.get("cases", {}) | section[code].get("cases", {})


@cache
def wording(code: str, *cases: str | None) -> dict[str, Any]:
    """The entry of a code, with these cases laid over it in order. A case of `None` is skipped."""
    section = _CATALOGUE[_LINK_OF_CODE[code]]
    entry = _DEFAULTS | _PHRASES | section.get("phrases", {}) | section[code]
    for name in filter(None, cases):
        case = cases_of(code)[name]
        if "fix" in case:
            entry["settings"] = []
        entry |= case
    return entry


def manual_page() -> str:
    """The text of `docs/findings.md`."""
    blocks = [_INTRO.strip()]
    for link, section in _CATALOGUE.items():
        blocks.append(f"## {section['title']}")
        if "intro" in section:
            blocks.append(section["intro"])
        rows = ["| Code | Needs | Means |", "|---|---|---|"]
        for code in CODES_BY_LINK[link]:
            entry = wording(code)
            severity = "" if entry["severity"] == "warning" else f" ({entry['severity']})"
            needs = f"{entry['needs']} " if entry["needs"] else ""
            rows.append(f"| `{code}`{severity} | {needs}| {entry['means']} |")
        blocks.append("\n".join(rows))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(manual_page(), end="")
