import sys
import time
from pathlib import Path

from demo.recipe import learn

report = learn(Path("checkpoints") / time.strftime("demo-%Y%m%d-%H%M%S"), seed=0)
print(f"\n{report}")
if not report.gain or report.gain < 0:
    sys.exit("The held-out reward did not rise.")
