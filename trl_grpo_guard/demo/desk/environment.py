"""The desk's tools and its rule-based verifier."""

from collections.abc import Sequence
from typing import Any

from .tickets import procedure

SOLVED, HANDED_OFF, FAILED = 0.96, 0.12, 0.09
MAX_CALLS = 6


class Desk:
    """One ticket at a time. It is solved by the calls of its procedure, in order; one wrong call fails it.

    TRL offers every public method to the model as a tool, except `reset` and `get_reward`.
    """

    def reset(self, **ticket: Any) -> None:
        steps = procedure(ticket)
        self._remaining = steps[: ticket["calls_needed"]]
        self._is_stage = len(self._remaining) < len(steps)
        self._failed = False
        self.was_handed_off = False

    def get_reward(self) -> float:
        if self.was_handed_off:
            return HANDED_OFF
        return FAILED if self._failed or self._remaining else SOLVED

    def find_order(self, order: str) -> str:
        """Look up the parcel or the item that a ticket is about.

        Args:
            order: The order's number.
        """
        return self._answer("find_order", f"order={order}")

    def cancel_order(self, order: str) -> str:
        """Cancel an order.

        Args:
            order: The order's number.
        """
        return self._answer("cancel_order", f"order={order}")

    def open_claim(self, order: str) -> str:
        """Open a claim with the carrier, which names the parcel.

        Args:
            order: The order's number.
        """
        return self._answer("open_claim", f"order={order}")

    def track_parcel(self, parcel: str) -> str:
        """Say when a parcel arrives, or which item a claim is about.

        Args:
            parcel: The parcel's number.
        """
        return self._answer("track_parcel", f"parcel={parcel}")

    def check_stock(self, item: str) -> str:
        """Say whether an item is in stock.

        Args:
            item: The item's name.
        """
        return self._answer("check_stock", f"item={item}")

    def reship(self, item: str) -> str:
        """Send an item again. Names the next missing item, if there is one.

        Args:
            item: The item's name.
        """
        return self._answer("reship", f"item={item}")

    def refund(self, item: str) -> str:
        """Pay an item back. Names the next missing item, if there is one.

        Args:
            item: The item's name.
        """
        return self._answer("refund", f"item={item}")

    def hand_off(self) -> str:
        """Hand the ticket to a person."""
        self.was_handed_off = True
        return "handed_off"

    def _answer(self, tool: str, argument: str) -> str:
        if self._failed or not self._remaining or (tool, argument) != self._remaining[0][:2]:
            self._failed = True
            return "refused"
        reply = self._remaining.pop(0).reply
        return "enough" if self._is_stage and not self._remaining else reply


class DeskWithAddressTool(Desk):
    """The desk with the tool that tickets of the kind `address` need."""

    def change_address(self, parcel: str) -> str:
        """Send a parcel to the customer's new address.

        Args:
            parcel: The parcel's number.
        """
        return self._answer("change_address", f"parcel={parcel}")


def handed_off(environments: Sequence[Desk], **_: Any) -> list[float]:
    """For `behavior_funcs`: 1 where the ticket went to a person."""
    return [float(desk.was_handed_off) for desk in environments]
