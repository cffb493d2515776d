"""Classic Verifiers environments: those with a `load_environment()`, written for releases before 0.4.

The environment's own loop plays and scores each rollout, with a client of ours as its model.
"""
