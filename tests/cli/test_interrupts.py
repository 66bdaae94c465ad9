"""Ctrl-C ends the command at once and in silence, takes the compilers along, and leaves a library's user alone.

Nothing here is timed: what is interrupted would otherwise go on for much longer than a test waits.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import TEXT, TINY
from launchers import finish, on_ranks

import minigrad as mg

pytestmark = pytest.mark.slow

SCRIPT = "import sys\nfrom minigrad.cli import main\nsys.exit(main())\n"  # what pip writes
BY_CTRL_C = (130, -signal.SIGINT)  # a shell shows both as 130
#: Like the real one, it makes a temporary file and starts a child. It compiles only the probes.
ENDLESS_COMPILER = """#!/bin/sh
source=$(cat)
case "$source" in ""|*"probe("*) echo "$source" | cc "$@"; exit;; esac
mktemp >/dev/null
sleep 1000 &
echo $$ $! >> compilers
wait
"""
EAGER = "import minigrad as mg; mg.ones(64, 64).topk(2)"
COMPILED = "import minigrad as mg; mg.compile(lambda x: x * x + 1)(mg.ones(2))"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python as a terminal would, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    Path("temporary").mkdir()
    environment = {**os.environ, "MINIGRAD_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "temporary")}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "first"), str(Path(mg.__file__).parents[1])])
    processes = []

    def start(*words, ctrl_c=signal.SIG_DFL, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "process_group": 0}
        options |= {"env": environment | variables, "preexec_fn": lambda: signal.signal(signal.SIGINT, ctrl_c)}
        processes.append(subprocess.Popen([sys.executable, *words], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
    for pid in filter(is_running, compilers()):
        os.kill(pid, signal.SIGKILL)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(0o755)
    return str(Path(name).absolute())


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def interrupt(process, once_there_is):
    wait_until(lambda: process.poll() is not None or Path(once_there_is).exists())
    assert process.poll() is None, process.stderr.read()
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    return process.returncode, errors


def compilers():
    return [*map(int, Path("compilers").read_text().split())] if Path("compilers").exists() else []


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_nothing_is_left():
    wait_until(lambda: compilers() and not any(map(is_running, compilers())))
    assert [*Path("temporary").iterdir()] == []
    assert [path.suffix for path in Path("cache/v1").iterdir()] == [".so"]  # the probe


@pytest.mark.parametrize("module", ["numpy", "safetensors", "argparse"])
@pytest.mark.parametrize("way", ["bin/minigrad", "-m minigrad", "-u -mminigrad"])
def test_the_command_while_it_imports(start, way, module):
    """The import is in a call to C that never returns."""
    write(f"first/{module}.py", "import itertools\nopen('importing', 'w').close()\nsum(itertools.repeat(0))")
    write("bin/minigrad", SCRIPT)
    assert interrupt(start(*way.split(), "devices", "--ops"), "importing") == (-signal.SIGINT, "")


def test_the_command_while_it_compiles(start):
    process = start("-m", "minigrad", "devices", "--check", "cpu", CC=write("cc", ENDLESS_COMPILER))
    assert interrupt(process, "compilers") == (-signal.SIGINT, "")
    assert_nothing_is_left()


def test_train_while_it_compiles_its_first_step(start):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    options = "--data", "text.txt", *map(str, TINY), "--device", "cpu"
    status, errors = interrupt(
        start("-m", "minigrad", "train", *options, CC=write("cc", ENDLESS_COMPILER)), "compilers"
    )
    assert (status in BY_CTRL_C, "Traceback" in errors) == (True, False)
    assert_nothing_is_left()


def test_train_on_two_ranks_while_they_compile(start):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    places = {"MINIGRAD_CACHE": os.path.abspath("cache"), "TMPDIR": os.path.abspath("temporary")}
    options = "--data", "text.txt", *TINY, "--device", "cpu"
    job = on_ranks("MPICH", "-m", "minigrad", "train", *options, CC=write("cc", ENDLESS_COMPILER), **places)
    wait_until(lambda: job.poll() is not None or (compilers() and [*Path().glob("runs/*/model.safetensors")]))
    job.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(job)[2]
    wait_until(lambda: compilers() and not any(map(is_running, compilers())))
    assert [*Path("temporary").glob("minigrad-*")] == []


@pytest.mark.parametrize("code", [EAGER, COMPILED], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["bin/minigrad", "program.py"])
def test_the_compilers_go_too(start, name, code):
    status, errors = interrupt(start(write(name, code), CC=write("cc", ENDLESS_COMPILER)), "compilers")
    assert (status, "KeyboardInterrupt" in errors) == (-signal.SIGINT, name == "program.py")
    assert_nothing_is_left()


def test_a_program_can_catch_it_and_compile_again(start):
    code = f"""
import os
try:
    {COMPILED}
except KeyboardInterrupt:
    open("cc", "w").write('#!/bin/sh\\nexec cc "$@"')
    assert mg.compile(lambda x: x * x + 1)(mg.ones(2)).tolist() == [2, 2]
"""
    assert interrupt(start("-c", code, CC=write("cc", ENDLESS_COMPILER)), "compilers") == (0, "")


def test_a_ctrl_c_that_the_program_handles_spares_the_compiler(start):
    compiler = write("cc", '#!/bin/sh\ntouch compiling\nuntil [ -e handled ]; do sleep 0.01; done\nexec cc "$@"')
    code = f"import signal; signal.signal(signal.SIGINT, lambda *_: open('handled', 'w').close()); {COMPILED}"
    assert interrupt(start("-c", code, CC=compiler), "compiling") == (0, "")


LONG_KERNEL = """
import signal, sys
from minigrad import cli
from minigrad.devices.building import in_parallel
from minigrad.devices.cuda import nvrtc

def call(name, *arguments, call=nvrtc._call):
    if name == "nvrtcCompileProgram":
        open("compiling", "w").close()
    call(name, *arguments)

def compile(args=None):
    source = 'extern "C" __global__ void k(float* x) { float a = 0; %s x[0] = a; }' % ("a = sinf(a) + x[1];" * 20000)
    nvrtc.compile_kernels(source, "sm_90")

def command(args):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as when `train` gives up
    compile()

nvrtc.version()
nvrtc._call = call
"""


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("program.py", "compile()"),
        ("program.py", "in_parallel(compile, range(4))"),
        ("bin/minigrad", "compile()"),
        ("bin/minigrad", "in_parallel(compile, range(4))"),
        ("bin/minigrad", "sys.exit(cli._run(cli.argparse.Namespace(run=command))[0])"),
    ],
)
@pytest.mark.usefixtures("has_nvrtc")
def test_nvrtc_is_not_waited_for(start, name, line):
    status, errors = interrupt(start(write(name, LONG_KERNEL + line)), "compiling")
    assert status in BY_CTRL_C
    assert errors.endswith("KeyboardInterrupt\n") if name == "program.py" else errors == ""
    assert [*Path("cache/v1").iterdir()] == []


@pytest.mark.usefixtures("has_nvrtc")
def test_it_still_interrupts_a_wait_after_nvrtc_has_run(start):
    code = """
import os, threading
from minigrad.devices.cuda import nvrtc
nvrtc.compile_kernels("", "sm_90")
threading.Timer(0.2, open, ("waiting", "w")).start()
os.read(os.pipe()[0], 1)
"""
    assert interrupt(start("-c", code), "waiting")[0] == -signal.SIGINT


@pytest.mark.parametrize("way", ["mine/__init__.py", "-m mine minigrad"])
def test_importing_minigrad_changes_no_handler(start, way):
    write("mine/__main__.py", "")
    write(
        "mine/__init__.py",
        "import signal, sys\n"
        "def state(): return [*map(signal.getsignal, signal.valid_signals()), sys.excepthook]\n"
        f"before = state()\n{COMPILED}\nfrom minigrad.cli import main\nmain(['devices'])\nassert state() == before",
    )
    process = start(*way.split())
    assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def test_a_background_job_still_ignores_it(start):
    code = "import minigrad, signal\nsignal.raise_signal(signal.SIGINT)"
    assert start(write("bin/minigrad", code), ctrl_c=signal.SIG_IGN).wait(60) == 0
