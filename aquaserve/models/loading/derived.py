"""A model folder of links to other files, with a few of its own. Nothing that reads a model can miss the change."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from aquaserve.system.errors import UserError


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derived_folder(flag: str, parent: Path, linked: Mapping[str, Path], own: Mapping[str, str]) -> Path:
    """A folder under `parent` with these links and texts by name, made if need be. `flag` is what asked for it."""
    links = {name: str(linked[name]) for name in sorted(linked.keys() - own.keys())}
    derived = parent / digest(json.dumps([links, own]))
    try:
        if not derived.exists():
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                (draft := Path(scratch, "model")).mkdir()
                for name, target in links.items():
                    (draft / name).symlink_to(target)
                for name, text in own.items():
                    (draft / name).write_text(text)
                try:
                    draft.rename(derived)
                except OSError:
                    if not derived.exists():  # otherwise another server has just made the same
                        raise
    except OSError as error:
        raise UserError(f"{flag} can't write to {parent}: {error.strerror}. Set AQUASERVE_CACHE_DIR.") from None
    return derived
