"""A chat model behind an HTTP API. Each API is a module beside this one, on its maker's own SDK."""

import asyncio
import importlib
import os
import random
import re
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal, Protocol, Self, cast
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from gymwright.core.errors import DeclarationError, GymwrightError, one_line, require_extra
from gymwright.core.messages import JSONObject, user_turn
from gymwright.core.outages import Availability, Outage, OutOfPatience
from gymwright.core.outcome import is_reward
from gymwright.core.secrets import keep_secret, masked
from gymwright.formats.exchange import Reply, Request
from gymwright.formats.portable import PortableTools
from gymwright.models.policy import ChatError, ContextFull, Declined, Filtered
from gymwright.utils.concurrency import run_in_thread

APIS = {"openai": "openai", "responses": "openai", "anthropic": "anthropic"}
"""The maker of each API, whose SDK and variables it uses."""
PRICES = ("prompt", "completion", "cached", "cache_write")
SHORTEST_TIMEOUT = 600.0
SLOWEST_TOKENS_PER_SECOND = 10

_CONTEXT_FULL = re.compile(
    r"context.(length|size|window|limit)|maximum model length|(prompt|input) is too long|too many tokens"
    r"|is longer than the (maximum|model)",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content_filter|invalid_prompt|policy_violation|content filtering policy")
_PROBE = Request([user_turn("Hello.")], max_tokens=1)


class _Retryable(ChatError):
    """A request failed in a way that may pass: a rate limit, a server's error, a timeout or no connection."""

    is_rate_limit = False
    retry_after: float | None = None


@dataclass(frozen=True)
class Endpoint:
    """A policy that asks a model over OpenAI's or Anthropic's API.

    Only the fields that can change a reply are compared, or go into a digest.
    """

    model: str
    base_url: str | None = field(default=None, compare=False)
    """The server. By default it is that in the SDK's usual variable, or else the API maker's own."""
    api: Literal["openai", "responses", "anthropic"] = field(default="openai", compare=False)
    """With `openai`, chat completions, or Responses for a model that refuses those."""
    api_key: str | None = field(default=None, compare=False, repr=False)
    """The key. The SDK's usual variable is read only with no `base_url`, so that it goes to no other host."""
    temperature: float | None = None
    max_tokens: int = 4096
    timeout: float | None = field(default=None, compare=False)
    """Seconds for one request. By default 600, or a tenth of `max_tokens` if that is more."""
    retries: int = field(default=4, compare=False)
    """How often to retry a request that fails while its server takes others, with a longer wait each time."""
    extra: JSONObject = field(default_factory=dict)
    """More fields for each request, such as `top_p`."""
    prices: Mapping[str, float] = field(default_factory=dict, compare=False)
    """What a million tokens cost: `prompt`, `completion`, and perhaps `cached` and `cache_write`."""

    def __post_init__(self) -> None:
        keep_secret(keys=[self.api_key], url=self.base_url)
        if self.api not in APIS:
            raise DeclarationError(f"there is no API {self.api!r}; there is {', '.join(APIS)}")
        if not (isinstance(self.model, str) and self.model):
            raise DeclarationError(f"an Endpoint needs a model's name first, not {self.model!r}")
        if self.base_url is not None and not _is_url(self.base_url):
            raise DeclarationError(
                f"a model's URL is like http://127.0.0.1:8000/v1, and {self.base_url!r} is not"
            )
        if not (self.timeout is None or (is_reward(self.timeout) and self.timeout > 0)):
            raise DeclarationError(f"a model's timeout is a positive number of seconds, not {self.timeout!r}")
        are_numbers = all(is_reward(price) and price >= 0 for price in self.prices.values())
        if self.prices and not (are_numbers and {*PRICES[:2]} <= self.prices.keys() <= {*PRICES}):
            raise DeclarationError(
                "prices are numbers for a million tokens of prompt and of completion, and may add cached and "
                f"cache_write; {dict(self.prices)} is not that"
            )

    @classmethod
    def from_variables(cls, prefix: str, model: str | None = None) -> Self | None:
        """Return the endpoint that PREFIX_MODEL, PREFIX_URL, PREFIX_API, PREFIX_KEY and PREFIX_TIMEOUT
        describe.

        Returns None if no model is named. Raises `DeclarationError` for a bad value.
        """
        names = {"model": "MODEL", "base_url": "URL", "api": "API", "api_key": "KEY", "timeout": "TIMEOUT"}
        given: dict[str, Any] = {key: os.environ.get(f"{prefix}_{name}") for key, name in names.items()}
        given = {key: value for key, value in (given | ({"model": model} if model else {})).items() if value}
        if "timeout" in given:
            if not given["timeout"].replace(".", "", 1).isdecimal():
                raise DeclarationError(f"{prefix}_TIMEOUT must be a number of seconds")
            given["timeout"] = float(given["timeout"])
        try:
            return cls(**given) if "model" in given else None
        except DeclarationError as error:
            raise DeclarationError(f"in the {prefix}_ variables: {error}") from None

    @property
    def maker(self) -> str:
        """Whose API it speaks: `openai` or `anthropic`."""
        return APIS[self.api]

    def require(self) -> None:
        """Raise `MissingExtra` unless the API's SDK is installed."""
        require_extra(self.maker, self.maker)

    @property
    def settings(self) -> JSONObject:
        return {name: getattr(self, name) for name in ("model", "api", "temperature", "max_tokens", "extra")}

    async def reply(self, request: Request) -> Reply:
        """Send a request, and return the reply. Raises `ChatError` if there is none.

        An outage of the server is waited out, and any other failure that may pass is retried.
        """
        if lacks_access(self):
            raise ChatError(f"give {self.model}'s server as base_url, or set {self.maker.upper()}_API_KEY")
        if self.maker not in _loaded:
            self.require()
            _loaded[self.maker] = await run_in_thread(_prepared, self.maker)  # an SDK takes seconds to import
        send = partial(self._send, PortableTools(request))
        try:
            for retry in range(self.retries):
                try:
                    return await _availability(self).wait_out(send, self._diagnose)
                except _Retryable as failure:
                    back_off = min(0.5 * 2**retry, 8) * random.uniform(0.75, 1)
                    await asyncio.sleep(min(failure.retry_after or back_off, 60))
            return await _availability(self).wait_out(send, self._diagnose)
        except OutOfPatience as error:
            raise ChatError(str(error)) from error

    async def _send(self, portable: PortableTools) -> Reply:
        reply = portable.restore(await _loaded[self.maker].reply(self, portable.request))
        if reply.stop == "aborted":
            raise _Retryable(f"{self.model}'s server broke its reply off")
        if reply.stop == "filtered":
            raise Filtered(f"{self.model}'s reply was stopped by its service's content filter")
        return replace(reply, cost=self._cost(reply)) if self.prices else reply

    def _cost(self, reply: Reply) -> float:
        cached, written = reply.cached_tokens or 0, reply.cache_write_tokens or 0
        counts = (
            (reply.prompt_tokens or 0) - cached - written,
            reply.completion_tokens or 0,
            cached,
            written,
        )
        prices = (self.prices.get(name, self.prices["prompt"]) for name in PRICES)
        return sum(count * price for count, price in zip(counts, prices, strict=True)) / 1e6

    async def _diagnose(self, error: Exception) -> Outage | None:
        """Return the outage that an error shows, or None if the request itself may be the cause."""
        if not isinstance(error, _Retryable):
            return None
        if error.is_rate_limit or await self._is_down():
            return Outage(error.invalid.cause.partition(";")[0], error.is_rate_limit, error.retry_after)
        return None

    async def _is_down(self) -> bool:
        """Return whether even a request for one token fails."""
        try:
            await _loaded[self.maker].reply(self, _PROBE)
        except ChatError as error:
            return isinstance(error, _Retryable)
        return False

    @property
    def _seconds(self) -> float:
        return self.timeout or max(SHORTEST_TIMEOUT, self.max_tokens / SLOWEST_TOKENS_PER_SECOND)

    def reply_limit(self, request: Request) -> int:
        """Return the most tokens that the reply to this request may have."""
        return min(self.max_tokens, request.max_tokens or self.max_tokens)

    @property
    def sampling(self) -> dict[str, Any]:
        """The user's own fields of each request. Some models take no temperature, so it has no default."""
        return {**({} if self.temperature is None else {"temperature": self.temperature}), **self.extra}

    @property
    def client_options(self) -> dict[str, Any]:
        """The keywords of either SDK's client."""
        uses_makers_key = not self.base_url and _has_makers_key(self)
        return {
            "api_key": self.api_key or (None if uses_makers_key else "none"),  # an SDK insists on one
            "base_url": self.base_url,
            "timeout": self._seconds,
            "max_retries": 0,
        }

    def failure(self, error: Exception) -> ChatError:
        """Return the `ChatError` for an SDK's error, with a remedy and without the key."""
        status = getattr(error, "status_code", None)
        if status:
            cause = f"{self.model} answered with HTTP {status}{_remedy(self, status, str(error))}"
        elif "Timeout" in type(error).__name__:
            cause = f"{self.model} did not answer within {self._seconds:g} s"
        else:
            cause = f"{self.model} could not be reached; check its URL, and that its server is up"
        said = masked(one_line(error), [self.api_key])
        reason = f"{cause}: {said[:500]}"
        if status == 400 and _FILTERED.search(said):
            return Filtered(reason, f"a request to {self.model} was stopped by its service's content filter")
        if status in (400, 413, 422):
            return (ContextFull if status == 413 or _CONTEXT_FULL.search(said) else Declined)(reason, cause)
        if (status and status < 500 and status not in (408, 409, 429)) or "insufficient_quota" in said:
            return ChatError(reason, cause)
        failure = _Retryable(reason, cause)
        failure.is_rate_limit, failure.retry_after = status in (429, 529), _retry_after(error)
        return failure


def _retry_after(error: Any) -> float | None:
    """Return the seconds for which the reply in an SDK's error asks us to wait, if it does."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(AttributeError, KeyError, ValueError):
            if (seconds := float(error.response.headers[header]) * unit) > 0:
                return seconds
    return None


_servers: dict[tuple[str | None, str], Availability] = {}


def _availability(endpoint: Endpoint) -> Availability:
    return _servers.setdefault((address_of(endpoint), endpoint.model), Availability(endpoint.model))


def address_of(endpoint: Endpoint) -> str | None:
    """Return the URL that the SDK will use, or None for its maker's own."""
    return endpoint.base_url or os.environ.get(f"{endpoint.maker.upper()}_BASE_URL") or None


def lacks_access(endpoint: Endpoint) -> bool:
    """Return whether a request would go to the maker's service with no key."""
    return not (address_of(endpoint) or endpoint.api_key or _has_makers_key(endpoint))


def _has_makers_key(endpoint: Endpoint) -> bool:
    return any(os.environ.get(f"{endpoint.maker.upper()}_{name}") for name in ("API_KEY", "AUTH_TOKEN"))


def _remedy(endpoint: Endpoint, status: int, said: str) -> str:
    if "--tool-call-parser" in said:
        return "; start vLLM with --enable-auto-tool-choice and --tool-call-parser"
    if status in (401, 403):
        return "; check its key"
    if status not in (404, 405):
        return ""
    address = address_of(endpoint)
    if address and address.rstrip("/").endswith("/v1") != (endpoint.maker == "openai"):
        return "; its URL may need /v1 at the end" if endpoint.maker == "openai" else "; take /v1 off its URL"
    return "; check the model's name, and its URL"


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(str(text))
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # as for a port that is no number
        return False


class _Api(Protocol):
    async def reply(self, endpoint: Endpoint, request: Request) -> Reply: ...


_loaded: dict[str, _Api] = {}


@cache
def certificates() -> ssl.SSLContext:
    """Return one TLS context for all clients, since loading it takes longer than the rest of a client."""
    return ssl.create_default_context()


def _prepared(maker: str) -> _Api:
    certificates()
    return cast("_Api", importlib.import_module(f"gymwright.models.{maker}_api"))


def check_is_listening(endpoint: Endpoint) -> None:
    """Raise `GymwrightError` if the model's server is surely down, without taking several retries to say so.

    It only connects, and sends nothing. It blocks.
    """
    url = urlsplit(address_of(endpoint) or "")
    if not url.hostname or (getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.netloc)):
        return
    try:
        port = url.port or (443 if url.scheme == "https" else 80)
        socket.create_connection((url.hostname, port), timeout=5).close()
        _availability(endpoint).note_answer()
    except (ConnectionRefusedError, socket.gaierror) as error:
        raise GymwrightError(
            f"{endpoint.model}'s server cannot be reached at {url.netloc.rpartition('@')[2]} "
            f"({error.strerror}); start it, or check --base-url"
        ) from None
    except (OSError, ValueError):
        pass  # it may only be slow, or misspelt in a way that the SDK will name
