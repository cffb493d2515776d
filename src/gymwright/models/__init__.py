"""Policies: language models behind an API or in this process, and stand-ins for them."""

from gymwright.formats.exchange import Reply, Request, Tokens
from gymwright.models.endpoint import Endpoint
from gymwright.models.policy import ChatError, ContextFull, Declined, Noop, Policy, Reference, Scripted

__all__ = [
    "ChatError",
    "ContextFull",
    "Declined",
    "Endpoint",
    "Noop",
    "Policy",
    "Reference",
    "Reply",
    "Request",
    "Scripted",
    "Tokens",
]
