"""An ORS server for any Gym."""

from gymwright.ors.server.app import Server
from gymwright.ors.server.limits import Limits

__all__ = ["Limits", "Server"]
