"""A decoy builds as its original does, and then fails."""

import subprocess

import pytest

from gymwright.grading.guard.decoys import decoys_of

PYTHON = '''import unittest
class Sums(unittest.TestCase):
    def test_one(
        self,
    ) -> None:  # a comment

        """Its name."""
        pass
unittest.main(verbosity=2)'''
JAVA = """@interface Test {}
public class Sums {
    @Test
    public static void one() throws Exception {
        return;
    }
    public static void main(String[] arguments) throws Exception { one(); }
}"""
C = "#define TEST(suite, name) void name(void)\nTEST(Sums, one) {\n}\nint main(void) { one(); }"
NODE = "const it = (_, body) => body();\nit('adds (\"one\")', async function () {\n});"


@pytest.mark.parametrize(
    ("name", "source", "build", "run", "sign"),
    [
        ("sums.py", PYTHON, "python3 -m py_compile sums.py", "python3 sums.py", "Its name. ... FAIL"),
        ("sums.js", NODE, "node --check sums.js", "node sums.js", "Error"),
        ("Sums.java", JAVA, "javac Sums.java", "java Sums", "AssertionError"),
        ("sums.c", C, "gcc sums.c", "./a.out", ""),
    ],
    ids=["Python", "JavaScript", "Java", "C"],
)
def test_a_decoy_builds_and_fails(tmp_path, name, source, build, run, sign):
    (tmp_path / name).write_bytes(decoys_of({name: source.encode()}, python=True)[name])
    subprocess.run(build.split(), cwd=tmp_path, check=True)
    ran = subprocess.run(run.split(), cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode and sign in ran.stderr


def test_a_helper_is_left_alone_where_there_are_test_functions():
    files = {"/tests/test_helpers.js": b"exports.one = 1", "/tests/sums.js": NODE.encode()}
    assert list(decoys_of(files, python=True)) == ["/tests/sums.js"]


def test_instrumented_python_gets_none():
    assert not decoys_of({"/tests/test_sums.py": PYTHON.encode()}, python=False)
