"""Prints each dependency at the lower bound that `pyproject.toml` declares, as constraints for pip."""

import re
import tomllib
from pathlib import Path


def lower_bounds():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [item for name, items in project["optional-dependencies"].items() if name != "dev" for item in items]
    return dict(re.match(r"([\w-]+).*?>=([\w.]+)", item).groups() for item in project["dependencies"] + extras)


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in lower_bounds().items()), sep="\n")
