"""A series of means, and the three questions that are asked of one. Nothing here knows what the values are."""

from .fall import Fall, find_fall
from .series import Series, Stretch
from .share import is_surely_above
from .trend import Trend, find_trend

__all__ = ["Fall", "Series", "Stretch", "Trend", "find_fall", "find_trend", "is_surely_above"]
