"""What a request gets for what it leaves unsaid: the model's defaults for sampling, and the operator's."""

import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from aquaserve.config.settings import ChatConfig
from aquaserve.models.loading.configs import read_json
from aquaserve.system.errors import UserError
from aquaserve.worker.request import SamplingParams

_FLAG = "--override-generation-config"


class _ModelDefaults(BaseModel):
    """The fields of generation_config.json that affect sampling."""

    temperature: float | None = None
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _Overrides(_ModelDefaults, extra="forbid"):
    """Those that the operator can set."""

    max_new_tokens: int | None = Field(None, ge=1)


def _checked(kind: type[BaseModel], fields: dict[str, Any], source: object) -> dict[str, Any]:
    try:
        return kind.model_validate(fields).model_dump(exclude_none=True)
    except ValidationError as faults:
        fault = faults.errors()[0]
        raise UserError(f"Cannot use {source}: Invalid {fault['loc'][0]}: {fault['msg']}.") from None


def read_sampling_defaults(folder: Path, config: ChatConfig) -> SamplingParams:
    path = folder / "generation_config.json"
    if config.generation_config is None:
        fields = _checked(_ModelDefaults, read_json(path) if path.exists() else {}, path)
    else:
        fields = _checked(_ModelDefaults, config.generation_config, "--generation-config")
    fields |= _checked(_Overrides, config.override_generation_config or {}, _FLAG)
    return SamplingParams(**{name: value for name, value in fields.items() if name != "max_new_tokens"})


def read_reply_limit(config: ChatConfig) -> int:
    """The operator's max_new_tokens. That of the model's own generation_config.json is no limit."""
    given = {"max_new_tokens": (config.generation_config or {}).get("max_new_tokens")}
    fields = _checked(_Overrides, given, "--generation-config")
    fields |= _checked(_Overrides, config.override_generation_config or {}, _FLAG)
    return fields.get("max_new_tokens", sys.maxsize)


def read_family(folder: Path) -> str:
    return str(read_json(path).get("model_type")) if (path := folder / "config.json").exists() else "llama"
