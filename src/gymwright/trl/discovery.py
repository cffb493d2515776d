"""Which tools to bind. TRL fixes them before the first episode, so a task's own are found by a probe."""

import logging

from gymwright.core.episode import Episode
from gymwright.core.errors import UnknownTask
from gymwright.core.outcome import Invalid
from gymwright.core.tools import ListToolsOutput, ToolSpec
from gymwright.core.world import TaskRef
from gymwright.trl.source import Source, for_each

logger = logging.getLogger(__name__)


async def discover_tools(source: Source) -> ListToolsOutput:
    gym = await source.gym()
    settings, shared = source.settings, await gym.tools()
    if gym.info.converses:
        source.warn(
            "%s answers text turns, but TRL's tool loop ends at the model's first text; for more turns, "
            "use gymwright train --use-harness, or Harnessed",
            gym.info.name,
        )
    if not settings.discover_task_tools:
        return shared
    if settings.task_tools_discovery_index is not None:
        indices = [settings.task_tools_discovery_index]
    else:
        indices = [0] if settings.indices is None else sorted(set(settings.indices))
    merged = {tool.name: tool for tool in shared.tools}
    for tools in await for_each(indices, lambda index: _probe(source, TaskRef(settings.split, index))):
        for tool in tools:
            if merged.setdefault(tool.name, tool) != tool:
                source.warn("the tool %r differs between tasks; every prompt will show the first", tool.name)
    return shared.model_copy(update={"tools": list(merged.values())})


async def _probe(source: Source, task: TaskRef) -> list[ToolSpec]:
    async def read(episode: Episode) -> list[ToolSpec] | Invalid:
        return episode.outcome if isinstance(episode.outcome, Invalid) else episode.tools

    try:
        found = await source.with_episode(task, read)
        if isinstance(found, Invalid):  # a passing fault would cost the whole run these tools
            found = await source.with_episode(task, read)
    except UnknownTask as error:
        found = Invalid(str(error))
    if isinstance(found, Invalid):
        logger.warning("the tools of task %d are unknown, so are left out: %s", task.position, found.reason)
        return []
    return found
