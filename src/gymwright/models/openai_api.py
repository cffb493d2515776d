"""A client of OpenAI's chat completions and Responses, which vLLM, SGLang and llama.cpp also serve."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import openai

from gymwright.core.logs import WarnOnce
from gymwright.core.messages import Message, user_turn
from gymwright.formats import openai_chat, openai_responses
from gymwright.formats.exchange import Reply, Request
from gymwright.models.endpoint import Endpoint, address_of, certificates
from gymwright.models.policy import ChatError, ContextFull, Declined, Filtered

_FOR_TOKENS = {"logprobs": True, "return_token_ids": True}
_UNREAD_CALL = re.compile(
    r"failed to parse (tool call|input)|tool_use_failed|(malformed|incomplete) .{0,40}tool[ _-]call",
    re.IGNORECASE,
)
_LIMIT_TOO_HIGH = re.compile(r"tokens is too large|tokens=\d+ cannot be greater than")
_COUNTS_THE_REPLY = re.compile(r"completion|max_tokens|output tokens")
_SHORTEST_RESPONSE = 16
_UNCHANGED_DISTRIBUTION = {"temperature": 1, "top_p": 1, "top_k": -1}
_IMPOSSIBLE = -1000  # JSON has no infinity, so vLLM writes -9999
_RAW_LOGPROBS = (
    "%s's log-probabilities are not those that it sampled from, so only its token ids are stored; "
    "start vLLM with --logprobs-mode processed_logprobs"
)

_warn = WarnOnce(logging.getLogger(__name__))


@dataclass
class _Dialect:
    """What a server's answers have shown that it wants."""

    uses_responses: bool
    gives_tokens: bool
    limit_name: str
    """OpenAI's newer models refuse `max_tokens`, and some other servers ignore its newer name."""
    has_sampling_logprobs: bool | None = None


_dialects: dict[tuple[str | None, str, str], _Dialect] = {}


async def reply(endpoint: Endpoint, request: Request) -> Reply:
    """Send one request, asking for token ids if the server gives them. Raises `ChatError` if it fails.

    If the server refuses it and says what it wants instead, it is sent again in that form, as are later ones.
    """
    server, is_hosted = (address_of(endpoint), endpoint.model, endpoint.api), _is_hosted(endpoint)
    limit_name = "max_completion_tokens" if is_hosted else "max_tokens"
    dialect = _dialects.get(server) or _Dialect(endpoint.api == "responses", not is_hosted, limit_name)
    limit: int | None = endpoint.reply_limit(request)
    while True:
        try:
            answer = await _ask(endpoint, request, dialect, limit)
        except ChatError as error:
            if limit and _refuses_the_limit(error):
                limit = None  # the server then allows whatever room is left
            elif (wanted := _adapted(dialect, error, request)) != dialect:
                dialect = wanted
            else:
                raise
        else:
            _dialects[server] = dialect  # only now, since the refusal may have been of something else
            return await _with_true_logprobs(endpoint, dialect, answer)


def _refuses_the_limit(error: ChatError) -> bool:
    pattern = _COUNTS_THE_REPLY if isinstance(error, ContextFull) else _LIMIT_TOO_HIGH
    return bool(pattern.search(str(error)))


def _adapted(dialect: _Dialect, error: ChatError, request: Request) -> _Dialect:
    """Return the dialect that an error asks for, which is the same one if it asks for nothing."""
    if dialect.uses_responses or isinstance(error, ContextFull | Filtered):
        return dialect
    if "v1/responses" in str(error):
        return replace(dialect, uses_responses=True)
    if "max_completion_tokens" in str(error) and dialect.limit_name == "max_tokens":
        return replace(dialect, limit_name="max_completion_tokens")
    return (
        replace(dialect, gives_tokens=False)
        if isinstance(error, Declined) and request.wants_tokens
        else dialect
    )


async def _ask(endpoint: Endpoint, request: Request, dialect: _Dialect, limit: int | None) -> Reply:
    extra = endpoint.sampling
    if dialect.uses_responses:
        fields = openai_responses.write_request(request)
        fields |= {"max_output_tokens": max(limit, _SHORTEST_RESPONSE)} if limit else {}
        if "reasoning_effort" in extra:
            extra["reasoning"] = {"effort": extra.pop("reasoning_effort")}
    else:
        fields = openai_chat.write_request(request) | ({dialect.limit_name: limit} if limit else {})
        extra = (_FOR_TOKENS if dialect.gives_tokens and request.wants_tokens else {}) | extra
    try:
        body = await _post(endpoint, dialect, fields | extra)
        if dialect.uses_responses:
            return openai_responses.read_reply(body)
        return openai_chat.read_reply(body, str(request.turn))
    except openai.OpenAIError as error:
        if request.tools and _UNREAD_CALL.search(str(error)):  # some servers answer the model's slip so
            return Reply(Message(role="assistant", blocks=[]), problem="The server could not read it.")
        raise endpoint.failure(error) from error
    except (AttributeError, TypeError, LookupError, ValueError) as error:
        wanted = "response" if dialect.uses_responses else "chat completion"
        raise ChatError(f"{endpoint.model} gave no {wanted}; check its URL") from error


async def _post(endpoint: Endpoint, dialect: _Dialect, fields: Mapping[str, Any]) -> Any:
    async with openai.DefaultAsyncHttpxClient(verify=certificates()) as http:
        client = openai.AsyncOpenAI(http_client=http, **endpoint.client_options)
        path = "/responses" if dialect.uses_responses else "/chat/completions"
        return await client.post(path, body={"model": endpoint.model, **fields}, cast_to=object)


async def _with_true_logprobs(endpoint: Endpoint, dialect: _Dialect, answer: Reply) -> Reply:
    """Drop a reply's log-probabilities, unless they are those of the distribution that it was drawn from.

    By default a server gives the model's own, from before `temperature`, `top_p` and `top_k`. A trainer
    would take those for the sampler's. A setting that we leave out may be set by the model's own files.
    """
    tokens = answer.tokens
    if not (tokens and tokens.prompt and tokens.logprobs) or endpoint.sampling == _UNCHANGED_DISTRIBUTION:
        return answer
    if dialect.has_sampling_logprobs is None:
        dialect.has_sampling_logprobs = await _applies_top_k_to_logprobs(endpoint, dialect)
    if dialect.has_sampling_logprobs:
        return answer
    _warn(_RAW_LOGPROBS, endpoint.model)
    return replace(answer, tokens=tokens._replace(logprobs=None))


async def _applies_top_k_to_logprobs(endpoint: Endpoint, dialect: _Dialect) -> bool | None:
    """Return whether the second likeliest token is impossible with `top_k=1`, or None if it is unknown."""
    fields = openai_chat.write_request(Request([user_turn("Hello.")]))
    fields |= {dialect.limit_name: 1, "temperature": 1, "top_k": 1, "logprobs": True, "top_logprobs": 2}
    try:
        [entry] = (await _post(endpoint, dialect, fields))["choices"][0]["logprobs"]["content"]
        return bool(min(each["logprob"] for each in entry["top_logprobs"]) < _IMPOSSIBLE)
    except (openai.BadRequestError, TypeError, LookupError, ValueError):
        return False
    except openai.OpenAIError:
        return None


def _is_hosted(endpoint: Endpoint) -> bool:
    return "api.openai.com" in (address_of(endpoint) or "api.openai.com")
