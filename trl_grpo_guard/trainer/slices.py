"""Finds the dataset's columns with few values, by which rewards are split."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from ..learned.answers import ANSWER_COLUMNS

_MOST_COLUMNS, _MOST_VALUES, _LONGEST_VALUE = 4, 12, 40
_ROWS_READ = 1000
_TYPES = ("string", "large_string", "bool", "int")


class Slices:
    """A stream has none, as reading ahead could change it. All ranks find the same, and send only indices."""

    def __init__(self, dataset: Any) -> None:
        self._values: dict[str, list[Any]] = {}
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
            is_few = 1 < len(values) <= min(_MOST_VALUES, len(rows) / 4) and len(self._values) < _MOST_COLUMNS
            if is_few and all(len(str(value)) <= _LONGEST_VALUE for value in values):
                self._values[name] = values

    def __bool__(self) -> bool:
        return bool(self._values)

    def indices(self, columns: Mapping[str, Sequence[Any]], rows: int) -> np.ndarray:
        """(rows, columns), NaN where a row has another value or none."""
        table = np.full((rows, len(self._values)), math.nan)
        for place, (name, values) in enumerate(self._values.items()):
            for row, value in enumerate(columns.get(name, ())):
                if isinstance(value, str | int) and value in values:
                    table[row, place] = values.index(value)
        return table

    def labels(self, indices: np.ndarray) -> list[tuple[str, ...]]:
        return [
            tuple(
                f"{name}={values[int(at)]}"
                for (name, values), at in zip(self._values.items(), row, strict=True)
                if at == at
            )
            for row in indices.tolist()
        ]

    def add_evaluation(self, indices: np.ndarray, rewards: np.ndarray) -> None:
        for labels, reward in zip(self.labels(indices), rewards.tolist(), strict=True):
            for label in labels if math.isfinite(reward) else ():
                self._evaluation[label].append(reward)

    def take_evaluation(self, group_size: int) -> dict[str, tuple[float, int]]:
        """The mean and the groups of each slice, since this was last called."""
        rewards, self._evaluation = self._evaluation, defaultdict(list)
        return {label: (sum(each) / len(each), math.ceil(len(each) / group_size)) for label, each in rewards.items()}
