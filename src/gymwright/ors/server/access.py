"""Who may call, and how much of an outcome they are shown."""

from dataclasses import dataclass, field
from hmac import compare_digest

from starlette.requests import HTTPConnection

from gymwright.core.outcome import Invalid, Outcome
from gymwright.ors import wire
from gymwright.ors.server.http import Rejected


@dataclass(frozen=True)
class AccessRules:
    api_key: str | None = field(repr=False)
    author_key: str | None = field(repr=False)
    reveal_exceptions: bool

    def admit(self, request: HTTPConnection) -> None:
        if not self.api_key or _carries(request, wire.API_KEY_HEADER, self.api_key):
            return
        if not _carries(request, "Authorization", f"Bearer {self.api_key}"):
            raise Rejected(
                401, f"this server needs its API key in {wire.API_KEY_HEADER}, or as a bearer token"
            )

    def is_author(self, request: HTTPConnection) -> bool:
        return bool(self.author_key and _carries(request, wire.AUTHOR_KEY_HEADER, self.author_key))

    def visible(self, outcome: Outcome, request: HTTPConnection) -> Outcome:
        if self.is_author(request) or (self.reveal_exceptions and isinstance(outcome, Invalid)):
            return outcome
        return outcome.redacted()


def _carries(request: HTTPConnection, header: str, key: str) -> bool:
    return compare_digest(request.headers.get(header, "").encode("latin-1"), key.encode())
