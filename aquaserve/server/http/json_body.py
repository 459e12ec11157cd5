"""Reads a request's JSON body into a model, in any dialect."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import from_json

from aquaserve.frontend.json_limits import check_parts
from aquaserve.system.errors import InvalidRequest

Model = TypeVar("Model", bound=BaseModel)


class JsonObject(BaseModel):
    """A JSON object in a request. A field that is null counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


def validated(kind: type[Model], fields: Any) -> Model:
    """Raises InvalidRequest, which names the first fault and doesn't quote the body."""
    try:
        return kind.model_validate(fields)
    except ValidationError as faults:
        fault = faults.errors(include_input=False)[0]
        param = "".join(f"[{at}]" if isinstance(at, int) else f".{at[:40]}" for at in fault["loc"])[1:]
        param = param.removesuffix(".[key]")
        raise InvalidRequest(f"Invalid {param}: {fault['msg'].removeprefix('Value error, ')}.", param) from None


def load_json(raw: bytes) -> Any:
    try:
        check_parts(raw)
    except ValueError as error:
        raise InvalidRequest(f"The body is too complex: {error}.") from None
    try:
        try:
            return from_json(raw)
        except ValueError:
            # A client that cuts a UTF-16 string inside an emoji sends a lone surrogate. Python's parser takes it.
            text = json.dumps(json.loads(raw), ensure_ascii=False)
            return from_json(re.sub("[\ud800-\udfff]", "\ufffd", text))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
