from gymwright.authoring.environment import Environment
from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.tools import Toolset, terminal, tool
from gymwright.authoring.user import SimulatedUser
from gymwright.core.episode import Episode
from gymwright.core.errors import EnvironmentFailure, GymwrightError, ToolError, UnknownTask, Unsupported
from gymwright.core.gym import Candidate, Gym, Resources, Split
from gymwright.core.messages import (
    SUPPORTED_MESSAGE_BLOCK_TYPES,
    Blocks,
    ImageBlock,
    JSONObject,
    JSONValue,
    Message,
    MessageBlocks,
    ReasoningBlock,
    Role,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from gymwright.core.outcome import Graded, GroupCandidate, GroupScore, Invalid, Outcome, Verdict
from gymwright.core.tools import ListToolsOutput, TerminalToolSpec, ToolCall, ToolOutput, ToolSpec
from gymwright.core.world import EpisodeOptions, EpisodeRequest, GymInfo, Opening, TaskRef, World
from gymwright.grading import Gate, Item, Rubric, Submission
from gymwright.ors.server import Limits, Server
from gymwright.targets import load
from gymwright.version import __version__

__all__ = [
    "SUPPORTED_MESSAGE_BLOCK_TYPES",
    "Blocks",
    "Candidate",
    "Environment",
    "EnvironmentFailure",
    "Episode",
    "EpisodeOptions",
    "EpisodeRequest",
    "Gate",
    "Graded",
    "GroupCandidate",
    "GroupScore",
    "Gym",
    "GymInfo",
    "GymwrightError",
    "ImageBlock",
    "Invalid",
    "Item",
    "JSONObject",
    "JSONValue",
    "Limits",
    "ListToolsOutput",
    "Message",
    "MessageBlocks",
    "Opening",
    "Outcome",
    "ReasoningBlock",
    "Resources",
    "Role",
    "Rubric",
    "SandboxTools",
    "Server",
    "SimulatedUser",
    "Split",
    "Submission",
    "TaskRef",
    "TerminalToolSpec",
    "TextBlock",
    "ToolCall",
    "ToolCallBlock",
    "ToolError",
    "ToolOutput",
    "ToolResultBlock",
    "ToolSpec",
    "Toolset",
    "UnknownTask",
    "Unsupported",
    "Verdict",
    "World",
    "__version__",
    "load",
    "terminal",
    "tool",
]
