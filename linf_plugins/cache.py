"""Where compiled kernels and journals are kept. They only save time, so the work goes on without them."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder under the user's cache folder, which need not exist yet. None for a user with no home."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, as Path's would raise
    return None if root.startswith("~") else Path(root, "linf_plugins", name)
