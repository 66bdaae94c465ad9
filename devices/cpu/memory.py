"""How much more of the host's memory this process may use."""

import contextlib
import re
import resource
from pathlib import Path


def free_bytes(root: Path = Path("/")) -> int | None:
    """The least of the machine's, a container's and `ulimit -v`'s. None where the system does not say, as on macOS."""

    def field(file: str, name: str) -> int:
        return int(re.findall(rf"^{name}:?\s*(\d+)", (root / file).read_text(), re.MULTILINE)[0])

    found = []
    with contextlib.suppress(OSError, IndexError):
        found.append(1024 * (field("proc/meminfo", "MemAvailable") + field("proc/meminfo", "SwapFree")))
    for limit, use, name in (("memory.max", "", "anon"), ("memory/memory.limit_in_bytes", "memory/", "total_rss")):
        with contextlib.suppress(OSError, IndexError):  # cgroups 2 and 1; without a limit, the first says "max"
            found.append(field(f"sys/fs/cgroup/{limit}", "") - field(f"sys/fs/cgroup/{use}memory.stat", name))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with contextlib.suppress(OSError, IndexError):
            found.append(addresses - 1024 * field("proc/self/status", "VmSize"))
    return max(min(found), 0) if found else None
