"""Bundled environments. Each module is the target `example:NAME`."""
