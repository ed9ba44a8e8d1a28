"""How much memory this machine lets a process have."""

import os
import re
from pathlib import Path


def host_memory_bytes() -> int:
    """The machine's memory, or less if a container or a batch system has set a limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = Path("/proc/self/cgroup")
    own = re.search(r"^0::/(.*)", groups.read_text(), re.MULTILINE) if groups.exists() else None
    folder = Path("/sys/fs/cgroup", own[1] if own else "")
    for file in (parent / "memory.max" for parent in (folder, *folder.parents)):
        if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
