"""Applies --hf-overrides, which replaces fields of a model's config."""

import json
import logging
from pathlib import Path
from typing import Any

from aquaserve.models.loading.configs import read_json
from aquaserve.models.loading.derived import derived_folder, digest
from aquaserve.system.errors import UserError

log = logging.getLogger("aquaserve")

_RECORD = "aquaserve-overrides.json"
_ROPE = {"rope_scaling", "rope_parameters", "rope_theta"}


def with_overrides(folder: Path, overrides: dict[str, Any], parent: Path) -> Path:
    """Returns a folder under `parent` that holds the model with the overrides applied, making it if need be."""
    config = read_json(folder / "config.json")
    if new := sorted(overrides.keys() - config.keys() - (config.get("text_config") or {}).keys() - _ROPE):
        log.warning("--hf-overrides sets %s, which the model's config.json doesn't have.", ", ".join(new))
    own = {"config.json": json.dumps(_merge(config, overrides)), _RECORD: json.dumps(overrides, sort_keys=True)}
    return derived_folder("--hf-overrides", parent, {path.name: path for path in folder.iterdir()}, own)


def overrides_digest(folder: Path) -> str:
    """A hash of the overrides that a folder was made with, or an empty string if it has none."""
    return digest((folder / _RECORD).read_text()) if (folder / _RECORD).exists() else ""


def _merge(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Applies the overrides, with RoPE in its new spelling only: given both, transformers silently drops a part."""
    if isinstance(text := config.get("text_config"), dict):  # a vision model, whose text model takes them
        if not isinstance(nested := overrides.get("text_config", {}), dict):
            raise UserError("text_config must be a JSON object.")
        inner = {name: value for name, value in overrides.items() if name not in config}
        outer = {name: value for name, value in overrides.items() if name in config}
        return config | outer | {"text_config": _merge(text, inner | nested)}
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
