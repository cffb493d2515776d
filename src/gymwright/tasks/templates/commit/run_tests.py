"""Put the hidden tests in place of the agent's, run them, and mark whether all that must pass did."""

import json
import runpy
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent


def main() -> None:
    plan = json.loads((HERE / "plan.json").read_text())
    runner = runpy.run_path(str(HERE / "pytest_runner.py"))
    hidden = [path for path in (HERE / "files").rglob("*") if path.is_file()]
    runner["restore"]([], {str(path.relative_to(HERE / "files")): path.read_bytes() for path in hidden})
    results = runner["run"](plan["run"], plan["own_modules"])
    # Cases are counted for each function, since their names may differ from run to run.
    passed = Counter(name.partition("[")[0] for name, status in results.items() if status == "passed")
    if not Counter({**plan["must_turn_green"], **plan["must_stay_green"]}) - passed:
        Path("/tmp/all-passed").touch()


if __name__ == "__main__":
    main()
