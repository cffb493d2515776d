"""Build, serve and train on reinforcement-learning environments for language-model agents."""

import importlib

# A name is imported when it is first used: a command or a worker needs few of them. Types are in the stub.
_NAMES = {
    "authoring.tools": "Toolset terminal tool",
    "authoring.environment": "Environment",
    "authoring.sandbox_tools": "SandboxTools",
    "authoring.user": "SimulatedUser",
    "core.episode": "Episode",
    "core.errors": "EnvironmentFailure GymwrightError ToolError UnknownTask Unsupported",
    "core.gym": "Candidate Gym Resources Split",
    "core.outcome": "Graded GroupCandidate GroupScore Invalid Outcome Verdict",
    "core.tools": "ListToolsOutput TerminalToolSpec ToolCall ToolOutput ToolSpec",
    "core.world": "EpisodeOptions EpisodeRequest GymInfo Opening TaskRef World",
    "version": "__version__",
    "grading": "Gate Item Rubric Submission",
    "targets": "load",
    "ors.server": "Limits Server",
    "core.messages": "SUPPORTED_MESSAGE_BLOCK_TYPES Blocks ImageBlock JSONObject JSONValue Message "
    "MessageBlocks ReasoningBlock Role TextBlock ToolCallBlock ToolResultBlock",
}
_HOMES = {name: f"{__name__}.{module}" for module, names in _NAMES.items() for name in names.split()}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
