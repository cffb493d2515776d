"""OpenAI's chat completions, which vLLM, SGLang, llama.cpp and others also speak."""

from typing import Any

import openai

from gymwright.models.chat import ChatError, Declined, Endpoint, Question, certificates


async def ask(endpoint: Endpoint, question: Question) -> str:
    request: dict[str, Any] = {
        "model": endpoint.model,
        "messages": [
            {"role": "system", "content": question.system},
            {"role": "user", "content": question.user},
        ],
    }
    # OpenAI's newer models refuse the old name, and some other servers ignore the new one.
    hosted = "api.openai.com" in (endpoint.base_url or "api.openai.com")
    request["max_completion_tokens" if hosted else "max_tokens"] = endpoint.max_tokens
    if endpoint.temperature is not None:
        request["temperature"] = endpoint.temperature
    if question.schema:
        form = {"name": "reply", "strict": True, "schema": question.schema}
        request["response_format"] = {"type": "json_schema", "json_schema": form}
    try:
        async with openai.DefaultAsyncHttpxClient(verify=certificates()) as http:
            client = openai.AsyncOpenAI(http_client=http, **endpoint.client_options)
            reply = await client.chat.completions.create(**request)
        choice = reply.choices[0]
        if choice.finish_reason == "content_filter" or choice.message.refusal:
            raise Declined(f"{endpoint.model} refused to answer")
        return str(choice.message.content or "")
    except openai.OpenAIError as error:
        raise endpoint.failure(error) from error
    except (AttributeError, TypeError, IndexError, ValueError) as error:
        raise ChatError(f"{endpoint.model} gave no chat completion; check its URL") from error
