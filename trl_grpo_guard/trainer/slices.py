"""Finds the dataset's columns with few values, by which rewards are split."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset

from ..learned.answers import ANSWER_COLUMNS

_MOST_COLUMNS, _MOST_VALUES, _LONGEST_VALUE = 4, 12, 40
_ROWS_READ = 1000
_TYPES = ("string", "large_string", "bool", "int")


class Slices:
    """A stream has none, as reading ahead could change it. All ranks find the same."""

    def __init__(self, dataset: Any) -> None:
        self.columns: dict[str, list[Any]] = {}  # each with its values
        self._evaluation: dict[str, list[float]] = defaultdict(list)
        if not isinstance(dataset, Dataset) or not len(dataset):
            return
        columns = [
            name
            for name, feature in dataset.features.items()
            if name not in ("prompt", *ANSWER_COLUMNS) and str(getattr(feature, "dtype", "")).startswith(_TYPES)
        ]
        rows = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _ROWS_READ), replace=False).tolist()
        for name, column in dataset.with_format(None).select_columns(columns)[rows].items() if columns else ():
            values = sorted(set(column) - {None})
            is_few = 1 < len(values) <= min(_MOST_VALUES, len(rows) / 4) and len(self.columns) < _MOST_COLUMNS
            if is_few and all(len(str(value)) <= _LONGEST_VALUE for value in values):
                self.columns[name] = values

    def labels(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        """Such as `source=gsm8k`. A value that was not seen at the start has none."""
        plain = [name for name in self.columns if isinstance(row.get(name), str | int)]
        return tuple(f"{name}={row[name]}" for name in plain if row[name] in self.columns[name])

    def add_evaluation(self, labels: tuple[str, ...], reward: float) -> None:
        for label in labels if math.isfinite(reward) else ():
            self._evaluation[label].append(reward)

    def take_evaluation(self, group_size: int) -> dict[str, tuple[float, int]]:
        """The mean and the groups of each slice, since this was last called."""
        rewards, self._evaluation = self._evaluation, defaultdict(list)
        return {label: (sum(each) / len(each), math.ceil(len(each) / group_size)) for label, each in rewards.items()}
