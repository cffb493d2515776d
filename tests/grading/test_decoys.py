"""A decoy builds and runs as its original does, and then fails."""

import subprocess

import pytest

from gymwright.grading.guard.decoys import MESSAGE, decoys_of

PYTHON = '''import unittest
class Sums(unittest.TestCase):
    def test_on_one_line(self): pass
    def test_one(
        self,
    ) -> None:  # a comment

        """Its name."""
        "a b".split()
        self.assertEqual(print("it ran"), None)
unittest.main()'''
JAVA = """@interface Test {}
public class Sums {
    @Test
    public static void one() throws Exception {
        System.out.println("it ran");
        return;
    }
    public static void main(String[] arguments) throws Exception { one(); }
}"""
C = '#include <stdio.h>\n#define TEST(a, b) int main(void)\nTEST(Sums, one)\n{\n  puts("it ran");\n}'
NODE = """const assert = require("assert"), it = (_, options, body) => body();
it('adds (a) => {', { timeout: 1 }, async function () {
  if (true) {
    assert.strictEqual(console.log("it ran"), undefined);
  }
});"""
ONE_LINE = 'const test = (_, body) => body();\ntest("a", () => { return console.log("it ran") })'


@pytest.mark.parametrize(
    ("name", "source", "command"),
    [
        ("sums.py", PYTHON, "python3 sums.py"),
        ("sums.js", NODE, "node sums.js"),
        ("sums.js", ONE_LINE, "node sums.js"),
        ("Sums.java", JAVA, "javac Sums.java && java Sums"),
        ("sums.c", C, "gcc sums.c && ./a.out"),
    ],
    ids=["Python", "JavaScript", "on one line", "Java", "C"],
)
def test_a_decoy_runs_and_then_fails(tmp_path, name, source, command):
    (tmp_path / name).write_bytes(decoys_of({name: source.encode()}, python=True)[name])
    ran = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode and ran.stdout.startswith("it ran") and MESSAGE in ran.stdout + ran.stderr


def test_a_helper_is_left_alone_where_there_are_test_functions():
    files = {"/tests/test_helpers.js": b"exports.one = 1", "/tests/sums.js": NODE.encode()}
    assert list(decoys_of(files, python=True)) == ["/tests/sums.js"]


def test_instrumented_python_gets_none():
    assert not decoys_of({"/tests/test_sums.py": PYTHON.encode()}, python=False)
