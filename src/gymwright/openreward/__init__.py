"""Runs environments that were written for the `openreward` SDK, unchanged, on our own sandboxes."""
