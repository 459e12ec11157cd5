"""Where bundles, models with overrides and replicas' copies are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aquaserve"
    return Path(os.environ.get("AQUASERVE_CACHE_DIR") or home).expanduser().absolute()
