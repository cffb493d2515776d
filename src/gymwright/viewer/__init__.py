"""A local web page over a run store."""

from gymwright.viewer.app import Viewer

__all__ = ["Viewer"]
