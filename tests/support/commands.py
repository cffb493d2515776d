"""The commands, as processes."""

import signal
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-m", "gymwright"]


def run(*arguments, **options):
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


@contextmanager
def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}

    def interruptible():  # a background job inherits SIGINT as ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, *map(str, arguments)], preexec_fn=interruptible, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
