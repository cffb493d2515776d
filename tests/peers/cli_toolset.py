"""Prints the schemas of the SDK's own CLI toolset."""

import json

from openreward.environments import Environment
from openreward.toolsets import CLIToolset


class Shell(Environment):
    toolsets = (CLIToolset,)


print(json.dumps({each.name: each.input_schema for each in Shell.list_tools().tools}))
