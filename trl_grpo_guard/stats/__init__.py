"""A series of means, the three questions that are asked of one, and a test of a sign.

Nothing here knows what the values are.
"""

from .fall import Fall, find_fall
from .series import Running, Series, SignTest, Stretch, is_surely_above
from .trend import Trend, find_trend

__all__ = ["Fall", "Running", "Series", "SignTest", "Stretch", "Trend", "find_fall", "find_trend", "is_surely_above"]
