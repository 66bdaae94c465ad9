"""Running a model's chat template, which is a program that a stranger wrote.

Jinja's sandbox lets it do nothing but make text. It does not bound time or memory: `'x' * 10**10` is one step. So this
file also runs as a script, in a process of its own that the system limits. That is why it imports nothing of minigrad.
"""

import contextlib
import datetime
import functools
import json
import re
import resource
import signal
import subprocess
import sys
from typing import Any, NoReturn

MAX_SECONDS, MAX_BYTES = 3, 512 * 2**20  # of processor time, and of memory
MAX_ADDED = 1_000_000  # characters, beyond four times the length of the messages
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")  # a block that only marks the text to train on


def render(template: str, messages: list[dict[str, Any]], tokens: dict[str, str]) -> str:
    """The text of a conversation. `tokens` are the special ones, under names such as bos_token."""
    limit = MAX_ADDED + 4 * len(json.dumps(messages, ensure_ascii=False))
    request = json.dumps([[*map(str, sys.path)], template, tokens | {"messages": messages}, limit])
    done = subprocess.run([sys.executable, "-I", "-S", __file__], input=request.encode(), capture_output=True)
    if done.returncode == 0:
        return json.loads(done.stdout)
    if done.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        raise ValueError(f"the model's chat template ran past its limit of {MAX_SECONDS} seconds")
    cause = " ".join(done.stderr.decode(errors="replace").split()) or f"status {done.returncode}"
    raise ValueError(f"the model's chat template failed: {cause}")


def _fill(template: str, variables: dict[str, Any]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    sandbox.add_extension("jinja2.ext.loopcontrols")
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    compiled = sandbox.from_string(_GENERATION.sub(r"\1with", template))
    return compiled.render(variables, tools=None, documents=None, add_generation_prompt=True)


def _serve() -> None:
    """Read a request, and write its text, or exit with the cause."""
    sys.path[:], template, variables, limit = json.loads(sys.stdin.buffer.read())
    for kind, amount in ((resource.RLIMIT_CPU, MAX_SECONDS), (resource.RLIMIT_AS, MAX_BYTES)):
        with contextlib.suppress(ValueError):  # a lower limit is set already
            resource.setrlimit(kind, (amount, amount))
    try:
        text = _fill(template, variables)
    except MemoryError:
        sys.exit(f"it needs more than its limit of {MAX_BYTES >> 20} MiB of memory")
    except Exception as error:  # a template's arithmetic can raise anything
        sys.exit(f"{error!s:.500}")
    if len(text) > limit:
        sys.exit(f"it makes {len(text):,} characters, and the limit for these messages is {limit:,}")
    print(json.dumps(text))


if __name__ == "__main__":
    _serve()
