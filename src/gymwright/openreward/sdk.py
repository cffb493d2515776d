"""The modules that a target gets when it imports `openreward`."""

import importlib
from types import ModuleType
from typing import Any

import gymwright
from gymwright.authoring import environment
from gymwright.openreward import sandboxes, settings, toolsets


class Environment(environment.Environment):
    """The SDK's base class. It has none of our own hooks, so their names are free for helpers."""

    _free_names = frozenset({"grade", "reference", "respond", "rubric"})


def _names(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _modules() -> dict[str, dict[str, Any]]:
    shared = _names(
        gymwright,
        "GroupCandidate GroupScore Message ReasoningBlock TerminalToolSpec ToolCallBlock "
        "ToolResultBlock ToolSpec",
    )
    types = shared | _names(
        gymwright,
        "SUPPORTED_MESSAGE_BLOCK_TYPES Blocks ImageBlock JSONObject JSONValue ListToolsOutput "
        "MessageBlocks Role Split TextBlock ToolCall ToolOutput",
    )
    hosted = _names(
        settings,
        "MachineSize SandboxBucketConfig SandboxEgressRule SandboxHostAlias SandboxNetworkPolicy "
        "SandboxSettings SandboxSidecarContainer",
    ) | _names(
        sandboxes,
        "AsyncSandboxesAPI FileTooLargeError FileTransferError FileTransferResult RunResult SandboxesAPI",
    )
    clients = _names(sandboxes, "AsyncOpenReward OpenReward")
    authoring = {"Environment": Environment, **_names(gymwright, "terminal tool")}
    server, toolset = _names(gymwright, "Server"), _names(toolsets, "Toolset")
    files = _names(toolsets, "download_text upload_text")
    cli = {
        name: value for name, value in vars(toolsets).items() if name.endswith(("Params", "Item", "Toolset"))
    }
    return {
        "openreward": shared | hosted | clients,
        "openreward.client": clients,
        "openreward.api": {},
        "openreward.api.sandboxes": hosted,
        "openreward.api.sandboxes.client": hosted,
        "openreward.api.sandboxes.types": hosted,
        "openreward.environments": types | authoring | server | toolset | files,
        "openreward.environments.environment": authoring,
        "openreward.environments.server": server,
        "openreward.environments.toolset": toolset,
        "openreward.environments.types": types,
        "openreward.toolsets": _names(toolsets, "BUILTIN_TOOLSETS CLIToolset Toolset"),
        "openreward.toolsets.cli": cli,
    }


def stand_in(name: str) -> ModuleType:
    """Return our module for one of the SDK's. Raises `ImportError` for a module or name that we lack."""
    if name not in (modules := _modules()):
        raise ImportError(sandboxes.lacking(name))

    def missing(attribute: str) -> Any:
        if f"{name}.{attribute}" in modules:
            return importlib.import_module(f"{name}.{attribute}")
        raise AttributeError(sandboxes.lacking(f"{name}.{attribute}"))

    module = ModuleType(name)
    vars(module).update(modules[name], __getattr__=missing, __path__=[])
    return module
