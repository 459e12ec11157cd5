"""Applies --hf-overrides, which replaces fields of a model's config.

The result is a model folder like any other, with links to the original's files and a config of its own, so nothing
that reads a model can miss the change.
"""

import hashlib
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from aquaserve.models.loading.configs import read_json
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

_RECORD = "aquaserve-overrides.json"
_ROPE = {"rope_scaling", "rope_parameters", "rope_theta"}


def with_overrides(folder: Path, overrides: dict[str, Any], parent: Path) -> Path:
    """Returns a folder under `parent` that holds the model with the overrides applied, making it if need be."""
    config = read_json(folder / "config.json")
    if new := sorted(overrides.keys() - config.keys() - _ROPE):
        log.warning("--hf-overrides sets %s, which the model's config.json doesn't have.", ", ".join(new))
    own = {"config.json": json.dumps(_merge(config, overrides)), _RECORD: json.dumps(overrides, sort_keys=True)}
    try:
        linked = sorted(path.name for path in folder.iterdir() if path.name not in own)
        derived = parent / _digest(json.dumps([str(folder), linked, own]))
        if not derived.exists():
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                (draft := Path(scratch, "model")).mkdir()
                for name in linked:
                    (draft / name).symlink_to(folder / name)
                for name, text in own.items():
                    (draft / name).write_text(text)
                try:
                    draft.rename(derived)
                except OSError:
                    if not derived.exists():  # otherwise another server has just made the same
                        raise
    except OSError as error:
        raise UserError(f"--hf-overrides can't write to {parent}: {error.strerror}. Set AQUASERVE_CACHE_DIR.") from None
    return derived


def overrides_digest(folder: Path) -> str:
    """A hash of the overrides that a folder was made with, or an empty string if it has none."""
    return _digest((folder / _RECORD).read_text()) if (folder / _RECORD).exists() else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _merge(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies the overrides, with RoPE in its new spelling only: given both, transformers silently drops a part."""
    merged = config | overrides
    if not _ROPE & overrides.keys():
        return merged
    (scaling, theta), (new_scaling, new_theta) = _rope(config), _rope(overrides)
    rope = (scaling if new_scaling is None else new_scaling) or {"rope_type": "default"}
    if theta := new_theta or theta:
        rope = rope | {"rope_theta": theta}
    return {name: value for name, value in merged.items() if name not in _ROPE} | {"rope_parameters": rope}


def _rope(fields: dict[str, Any]) -> tuple[dict[str, Any] | None, Any]:
    """Returns a config's RoPE scaling, or None if it has no field for that, and its rope_theta."""
    scaling = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(scaling, dict):
        raise UserError("rope_scaling and rope_parameters must be JSON objects.")
    spoken = "rope_scaling" in fields or "rope_parameters" in fields
    return scaling if spoken else None, scaling.get("rope_theta") or fields.get("rope_theta")
