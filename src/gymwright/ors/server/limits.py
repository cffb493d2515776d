"""What a server will take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 16 * 2**20
    max_depth: int = 64
    """How many objects and arrays may lie inside one another in a body."""
    max_sessions: int = 10_000
    max_pending_calls: int = 256
    """For one session."""
    idle_timeout: float = 900.0
    """Seconds without a request or ping after which a session is torn down."""
    setup_wait: float = 25.0
    """Seconds a request waits for set-up before it is told to come back."""
    drain_timeout: float = 60.0
    """Seconds for which, after SIGTERM, the open episodes may go on."""
    resume_window: float = 120.0
    """Seconds for which a finished call's result can be fetched again."""
