"""Statistics of a noisy curve: its trend, its falls and its level. Nothing here knows what the values are."""

from .series import Running, Series, SignTest, Stretch, is_surely_above
from .trend import Fall, Trend, find_fall, find_trend

__all__ = ["Fall", "Running", "Series", "SignTest", "Stretch", "Trend", "find_fall", "find_trend", "is_surely_above"]
