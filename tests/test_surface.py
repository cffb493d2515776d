"""The public API, the commands' flags and the routes are recorded in surface.txt.

A released line must stay. After adding to the surface, run this file as a script to record that.
"""

import ast
import importlib
import inspect
from pathlib import Path

from typer.main import get_command

import gymwright
from gymwright.cli import COMMANDS, app_for
from gymwright.expose import MCPServer, OpenEnvServer
from gymwright.targets import LoadOptions

RECORD = Path(__file__).with_name("surface.txt")
PACKAGE = Path(gymwright.__file__).parent


def signature_of(function):
    """Names and their kinds. Types and defaults' values are left out, since Python prints them variously."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in parameters
    ]
    return str(inspect.Signature([each for each in bare if each.name != "self"])).replace("Ellipsis", "...")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("gymwright")


def lines_of(name, value):
    yield name + (signature_of(value) if is_ours(value) and callable(value) else "")
    if inspect.isclass(value) and is_ours(value):
        for member in {member for base in filter(is_ours, value.__mro__) for member in vars(base)}:
            if not member.startswith(("_", "model_")):
                found = getattr(value, member, None)
                yield f"{name}.{member}{signature_of(found) if inspect.isroutine(found) else ''}"


def surface():
    seen = []
    for file in sorted(PACKAGE.rglob("__init__.py"), key=lambda file: (len(file.parts), file)):
        if "__all__" in file.read_text():
            module = importlib.import_module(".".join(file.parent.relative_to(PACKAGE.parent).parts))
            for name in module.__all__:
                value, path = getattr(module, name), f"{module.__name__}.{name}"
                yield from [path] if any(value is other for other in seen) else lines_of(path, value)
                seen.append(value)
    yield from (f"gymwright.load option {name}" for name in LoadOptions.__annotations__)
    for name in COMMANDS:
        for parameter in get_command(app_for(name)).commands[name].params:
            yield from (f"command {name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for kind in (gymwright.Server, MCPServer, OpenEnvServer):
        routes = kind([gymwright.load("example:echo")]).app._routes
        yield from (f"route {kind.__name__} {method} {path}" for method, path in routes)


def test_the_surface_is_as_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - now, "programs may be using what has gone or changed"
    assert not now - recorded, "record what is new: python tests/test_surface.py"


def test_the_stub_has_each_name_where_it_really_is():
    stub = ast.parse((PACKAGE / "__init__.pyi").read_text()).body
    homes = {
        name.name: line.module for line in stub if isinstance(line, ast.ImportFrom) for name in line.names
    }
    assert homes == gymwright._HOMES
    assert set(ast.literal_eval(stub[-1].value)) == set(gymwright.__all__)


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted(set(surface()))) + "\n")
