"""What `make run` runs: an audit, and then SmolLM2-135M learns `example:reviews` over HTTP, on a CPU."""

import os

# Set before transformers is imported, which is when they are read.
for switch in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"):
    os.environ.setdefault(switch, "1")
