"""Running Python in a process of its own, with a kernel cache of its own."""

import os
import subprocess
import sys
from pathlib import Path

import minigrad as mg


def start(code, cache, **variables):
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(mg.__file__).parents[1]),
        "MINIGRAD_CACHE": str(cache),
        **variables,
    }
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return errors
