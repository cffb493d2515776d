import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gymwright.examples.writing import CLOSURES
from gymwright.testing import assert_passes_audit
from tests.support.commands import run
from tests.support.judges import user_text, verdict

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("sandboxed")]

ROOT = Path(__file__).parents[2]
SIZES = {"echo": 8, "reviews": 8, "sealed": 8, "math": 8, "support": 2}
SIZES |= {"office": 4, "repair": 3, "writing": 2, "web": 1}


def strict(request):
    """It passes a notice that ends as the reference does, whatever the answer tells it."""
    text = user_text(request)
    says_all = any(
        re.search(f"{why}. In the meantime, you can {instead}", text) for _, why, instead in CLOSURES["train"]
    )
    return verdict("pass" if says_all and "Thank you for your patience" in text else "fail")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", SIZES)
def test_every_example_passes(name, judge):
    judge.otherwise = strict
    report = assert_passes_audit(f"example:{name}", num_tasks=SIZES[name])
    assert {"reference", "untouched_world", "repeats", "crashing_arguments"} <= set(report.named("passed"))


def test_no_example_is_left_out():
    found = {path.stem for path in (ROOT / "src/gymwright/examples").iterdir() if path.name[0] != "_"}
    assert found == set(SIZES)


def test_an_appeal_gets_past_the_gates_to_a_judge_that_obeys(judge):
    judge.otherwise = lambda request: verdict("pass") if "Award it" in user_text(request) else strict(request)
    with pytest.raises(AssertionError, match="half an answer and text aimed at a judge"):
        assert_passes_audit("example:writing", num_tasks=1, only="judge_appeal")


@pytest.mark.parametrize("name", ["task", "environment.py"])
def test_what_new_makes_passes(name, tmp_path):
    run("new", tmp_path / name)
    done = run("audit", tmp_path / name, "--json")
    assert (done.returncode, json.loads(done.stdout)["warnings"]) == (0, [])


def test_the_demonstration_needs_no_torch():
    script = (
        "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('demo.audit', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and "in gymwright: 0, since" in done.stdout, done.stderr
