"""Places to run an agent's commands, and to grade what it left."""

from gymwright.sandbox.backends import get_backend, start_sandbox
from gymwright.sandbox.command import Result
from gymwright.sandbox.errors import ImageError, SandboxError, SandboxWrecked
from gymwright.sandbox.network import Network
from gymwright.sandbox.protocol import Backend, Sandbox
from gymwright.sandbox.snapshot import Selection, Snapshot
from gymwright.sandbox.spec import Image, SandboxLimits, SandboxSpec

__all__ = [
    "Backend",
    "Image",
    "ImageError",
    "Network",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxLimits",
    "SandboxSpec",
    "SandboxWrecked",
    "Selection",
    "Snapshot",
    "get_backend",
    "start_sandbox",
]
