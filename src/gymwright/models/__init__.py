"""Clients of language models."""

from gymwright.models.chat import ChatError, Declined, Endpoint

__all__ = ["ChatError", "Declined", "Endpoint"]
