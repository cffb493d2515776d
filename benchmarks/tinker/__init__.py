"""Training through the Tinker adapter, on a server that runs on this machine's CPU."""
