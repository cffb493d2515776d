"""A client of Anthropic's Messages API, which gives no token ids."""

import re
from typing import Any

import anthropic

from gymwright.formats.anthropic_messages import read_reply, write_request
from gymwright.formats.exchange import Reply, Request
from gymwright.models.endpoint import Endpoint, certificates
from gymwright.models.policy import ChatError, Declined

_LONGEST_REPLY = re.compile(r"max_tokens: \d+ > (\d+)")


async def reply(endpoint: Endpoint, request: Request) -> Reply:
    """Send one request and return the reply. Raises `ChatError` if there is none."""
    try:
        return await _send(endpoint, request, endpoint.reply_limit(request))
    except Declined as declined:
        if not (most := _LONGEST_REPLY.search(str(declined))):
            raise
    return await _send(endpoint, request, int(most[1]))


async def _send(endpoint: Endpoint, request: Request, max_tokens: int) -> Reply:
    fields: dict[str, Any] = write_request(request) | {"model": endpoint.model, "max_tokens": max_tokens}
    try:
        async with anthropic.DefaultAsyncHttpxClient(verify=certificates()) as http:
            client = anthropic.AsyncAnthropic(http_client=http, **endpoint.client_options)
            answer = await client.messages.with_raw_response.create(**fields, extra_body=endpoint.sampling)
            return read_reply(answer.http_response.json())
    except anthropic.AnthropicError as error:
        raise endpoint.failure(error) from error
    except (AttributeError, TypeError, LookupError, ValueError) as error:
        cause = f"{endpoint.model} gave no message; check its URL"
        raise ChatError(f"{cause}: {error}", cause) from error
