import sys
import time
from pathlib import Path

from demo.recipe import learn
from gymwright.runs.store import store_folder

report = learn(Path("checkpoints") / time.strftime("demo-%Y%m%d-%H%M%S"), seed=0, store=store_folder())
print(f"\n{report}")
print("\nTo read these audits and this training run:\n  .venv/bin/gymwright view")
if not report.gain or report.gain < 0:
    sys.exit("The held-out reward did not rise.")
