"""One fix of one project, written as a row of each data set."""

import json

from tests.support.repositories import BUGGY_STATS, NEW_TESTS, STATS

MODULE = "tests/test_stats.py"
TURNING, STAYING = ("test_half", "test_quarter"), ("test_whole", "test_spread")


def rows_of(repository):
    """Gives the rows by their formats' names, for a repository from `with_a_fix`."""
    before, after = repository.git("rev-parse", "HEAD^", "HEAD").split()
    lists = {
        "FAIL_TO_PASS": [f"{MODULE}::{name}" for name in TURNING],
        "PASS_TO_PASS": [f"{MODULE}::{name}" for name in STAYING],
    }
    common = {"instance_id": "acme__stats-1", "problem_statement": "The mean is rounded down.", **lists}
    gym = common | {
        "repo": "acme/stats",
        "base_commit": before,
        "patch": repository.git("diff", before, after, "stats.py"),
        "test_patch": repository.git("diff", before, after, "tests"),
    }
    script = f"""#!/bin/bash
set -uxo pipefail
source /opt/miniconda3/bin/activate
cd /testbed
python -m pip install -e .
git apply -v - <<'EOF_1'
{gym["test_patch"]}
EOF_1
: '>>>>> Start Test Output'
python -m pytest -rA {MODULE}
: '>>>>> End Test Output'
git checkout {before} {MODULE}
"""
    diff = {
        "header": {"file": {"path": "stats.py"}},
        "old_file_content": BUGGY_STATS,
        "new_file_content": STATS,
    }
    added = [
        {
            "header": {"file": {"path": name}, "misc_line": "new file mode 100644"},
            "old_file_content": "",
            "new_file_content": text,
        }
        for name, text in {"NEWS": "Fixed.", "py.typed": ""}.items()
    ]
    config = {"test_cmd": f"python -m pytest -rA {MODULE}", "log_parser": "parse_log_pytest"}
    return {
        "SWE-bench": gym
        | {"eval_script": script, **{name: json.dumps(each) for name, each in lists.items()}},
        "SWE-Gym": gym,
        "SWE-rebench-V2": gym | {"language": "python", "install_config": config},
        "SWE-smith": common
        | {
            "repo": f"swesmith/acme__stats.{after[:8]}",
            "patch": repository.git("diff", after, before, "stats.py"),
        },
        "R2E-Gym": {
            "repo_name": "stats",
            "docker_image": f"localhost/stats_final:{after}",
            "commit_hash": after,
            "problem_statement": "[ISSUE]\nThe mean is rounded down.\n[/ISSUE]",
            "parsed_commit_content": json.dumps({"file_diffs": [*added, diff]}),
            "execution_result_content": json.dumps(
                {"test_file_names": ["test_1.py"], "test_file_codes": [NEW_TESTS]}
            ),
            "expected_output_json": json.dumps(dict.fromkeys([*TURNING, *STAYING], "PASSED")),
        },
    }


def save(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
