"""Any ORS server as a Gym."""

from gymwright.ors.client.endpoint import Endpoint
from gymwright.ors.client.gym import RemoteGym

__all__ = ["Endpoint", "RemoteGym"]
