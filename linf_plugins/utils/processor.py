"""What the operating system says about the CPU."""

import platform
from pathlib import Path


def cpu_info() -> str:
    """Linux's whole listing, or elsewhere the one line that Python knows."""
    listing = Path("/proc/cpuinfo")
    return listing.read_text() if listing.exists() else platform.processor()
