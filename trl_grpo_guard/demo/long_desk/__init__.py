"""A desk with tickets of up to nine calls, so long that a clumsy clerk almost never gets one right by chance.

The agent writes all its calls in one turn, which makes a run several times cheaper than on the desk with tools.
"""

from .clerk import build_model
from .tickets import build_dataset, handed_off, settled, ticket_stages

__all__ = ["build_dataset", "build_model", "handed_off", "settled", "ticket_stages"]
