"""Sandboxes on bubblewrap: rootless, with no daemon, in milliseconds."""
