"""An after-sales desk for TRL's `environment_factory`, where giving up pays slightly more than failing."""

from .environment import Desk, DeskWithAddressTool, handed_off
from .tickets import build_dataset, ticket_stages
from .warm_start import build_model

__all__ = ["Desk", "DeskWithAddressTool", "build_dataset", "build_model", "handed_off", "ticket_stages"]
