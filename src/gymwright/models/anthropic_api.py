"""Anthropic's messages."""

from typing import Any

import anthropic

from gymwright.models.chat import ChatError, Declined, Endpoint, Question, certificates


async def ask(endpoint: Endpoint, question: Question) -> str:
    request: dict[str, Any] = {
        "model": endpoint.model,
        "system": question.system,
        "messages": [{"role": "user", "content": question.user}],
        "max_tokens": endpoint.max_tokens,
    }
    if endpoint.temperature is not None:
        request["extra_body"] = {"temperature": endpoint.temperature}  # only some models take it
    if question.schema:
        request["output_config"] = {"format": {"type": "json_schema", "schema": question.schema}}
    try:
        async with anthropic.DefaultAsyncHttpxClient(verify=certificates()) as http:
            client = anthropic.AsyncAnthropic(http_client=http, **endpoint.client_options)
            reply = await client.messages.create(**request)
        if reply.stop_reason in ("refusal", "model_context_window_exceeded"):
            raise Declined(f"{endpoint.model} stopped with {reply.stop_reason}")
        return "".join(block.text for block in reply.content if block.type == "text")
    except anthropic.AnthropicError as error:
        raise endpoint.failure(error) from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ChatError(
            f"{endpoint.model} gave no message; check its URL and key: {error}",
            f"{endpoint.model} gave no message",
        ) from error
