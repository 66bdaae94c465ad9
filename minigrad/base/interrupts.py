"""Ctrl-C ends the `minigrad` command on the spot, whatever it is importing or computing.

Python's own way, KeyboardInterrupt, waits for any call into C, prints a traceback, and can be swallowed by an import.
So the command leaves the signal to the operating system, except where it has something to save or to tidy up.

The package imports this file first, because both ways to start the command import the package before anything else.
A program that merely imports minigrad keeps its handling.
"""

import os
import signal
import sys


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # while Python looks for the module, whose name comes just before its arguments
        return sys.orig_argv[-len(sys.argv)] in ("minigrad", "-mminigrad")
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "minigrad"


IS_COMMAND = _is_command()

if IS_COMMAND and signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
    # The first process of a container gets only the signals that it handles.
    signal.signal(signal.SIGINT, signal.SIG_DFL if os.getpid() != 1 else lambda *_: os._exit(130))
