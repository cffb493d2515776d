import subprocess
import sys

import pytest

from gymwright import GymwrightError, load

SOURCE = """
from gymwright import Environment
from words import WORD

class Base(Environment):
    def get_prompt(self): return WORD
    def grade(self, message): return 1

class {name}(Base):
    @classmethod
    def list_tasks(cls, split): return [{{}}]
"""


def write(folder, name="One", word="hello", extra=""):
    folder.mkdir(exist_ok=True)
    (folder / "words.py").write_text(f"WORD = {word!r}")
    (folder / "env.py").write_text(SOURCE.format(name=name) + extra)
    return folder / "env.py"


async def prompt_of(target):
    async with load(target) as gym, gym.open("train", 0) as episode:
        return episode.messages[0].text


async def test_two_targets_keep_their_own_neighbours(tmp_path):
    first, second = write(tmp_path / "a", word="first"), write(tmp_path / "b", word="second")
    assert [await prompt_of(target) for target in (first, second, first)] == ["first", "second", "first"]


async def test_a_server_file_gives_the_class_it_imports_without_running_it(tmp_path):
    write(tmp_path)
    (tmp_path / "server.py").write_text(
        "from env import One\nif __name__ == '__main__':\n    raise SystemExit"
    )
    assert await prompt_of(tmp_path / "server.py") == "hello"


async def test_a_file_in_a_package_may_import_relatively(tmp_path):
    file = write(tmp_path / "my_package", word="relative")
    (file.parent / "__init__.py").touch()
    file.write_text(file.read_text().replace("from words", "from .words"))
    assert await prompt_of(file) == "relative"


def test_one_of_several_classes_must_be_chosen(tmp_path):
    file = write(tmp_path, extra="class Two(One): pass")
    with pytest.raises(GymwrightError, match=r"several environments \(one, two\)"):
        load(file)
    assert {load(f"{file}:Two").info.name, load(file, env_name="two").info.name} == {"two"}
    with pytest.raises(GymwrightError, match="no environment 'Three'; it has one, two"):
        load(f"{file}:Three")


def test_the_digest_follows_the_code_wherever_it_lies(tmp_path):
    extra = "import words"
    files = [write(tmp_path / "a", extra=extra), write(tmp_path / "b", extra=extra)]
    files.append(write(tmp_path / "c", word="changed", extra=extra))
    original, copy, changed = (load(file).info.digest for file in files)
    assert original == copy != changed


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\n1 / 0", "line 2: ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("import nowhere", "No module named 'nowhere'; install it for "),
        ("import gymwright\ngymwright.ToolCall()", "line 2: ValidationError: .* name Field required"),
        ("x = 1", "defines no subclass .* `gymwright new`"),
        ("class Environment: ...", "import Environment from gymwright"),
        ("import gymwright\nclass E(gymwright.Environment): ...", "E has no tasks"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, source, message):
    (tmp_path / "env.py").write_text(source)
    with pytest.raises(GymwrightError, match=message):
        load(tmp_path / "env.py")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing/env.py", "no such file"),
        ("example:nope", "there is echo, math"),
        ("owner/name", "set OPENREWARD_API_KEY"),
        ("localhost:8080", "a target is"),
        ("ftp://localhost", "not a server's URL"),
        ("README.md", "not a Python file"),
        ("docs", "holds no task"),
        (3, "expected an Environment class"),
    ],
)
def test_a_bad_target_says_what_a_good_one_is(target, message):
    with pytest.raises(GymwrightError, match=message):
        load(target)


def test_importing_loads_no_heavy_library():
    code = "import sys, gymwright, gymwright.cli, gymwright.trl; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"aiohttp", "datasets", "starlette", "torch", "trl", "uvicorn"} & set(loaded.split())


def test_a_helper_with_a_hooks_name_is_warned_of_once(tmp_path, caplog):
    load(write(tmp_path, extra="    def reference(self, topic): ..."))
    assert caplog.messages == ["One.reference is not used, since the hook is reference(self)"]
