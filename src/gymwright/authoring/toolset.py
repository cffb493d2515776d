"""Tools that several environments share."""

from typing import Any

from gymwright.authoring.toolbox import check_at_definition


class Toolset:
    """A class of `@tool` methods. List it in `Environment.toolsets`; each episode makes one after set-up.

    One that is an async context manager is entered then, and left after the environment's teardown.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_at_definition([cls])

    def __init__(self, env: Any, sandbox_attr: str = "sandbox") -> None:
        self.env = env
        self.sandbox = getattr(env, sandbox_attr, None)

    @classmethod
    def name(cls) -> str:
        return cls.__name__
