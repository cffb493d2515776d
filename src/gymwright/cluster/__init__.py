"""Episodes on Ray actors."""

from gymwright.cluster.gym import RayGym

__all__ = ["RayGym"]
