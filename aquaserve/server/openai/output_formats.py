"""The ways in which a body can constrain the answer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from aquaserve.frontend.json_limits import check_parts
from aquaserve.server.http.json_body import JsonObject

MAX_ALTERNATIVES = 8192  # in structured_outputs.choice
ANY_OBJECT = {"type": "object"}


def _parsed_if_text(schema: Any) -> Any:
    if not isinstance(schema, str):
        return schema
    check_parts(schema)
    return from_json(schema)


Schema = Annotated[dict[str, Any], BeforeValidator(_parsed_if_text)]
Alternatives = Annotated[list[str], Field(min_length=1, max_length=MAX_ALTERNATIVES)]


class StructuredOutputs(JsonObject):
    """vLLM's way to constrain the answer: to a JSON Schema, any JSON object, a regex or one of some choices."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Alternatives | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_supported(cls, fields: Any) -> Any:
        options = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
        for name in ("grammar", "structural_tag", *options):
            if isinstance(fields, dict) and fields.get(name):
                raise ValueError(f"{name} is not supported by this server")
        return fields


class JsonSchema(JsonObject):
    """The JSON Schema that the answer must match."""

    schema_: Schema = Field(ANY_OBJECT, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _may_be_the_schema_itself(cls, fields: Any) -> Any:
        wrapper = {"name", "description", "strict", "schema"}
        bare = isinstance(fields, dict) and fields.get("schema") is None and fields.keys() - wrapper
        return {"schema": fields} if bare else fields


class ResponseFormat(JsonObject):
    """The format of the answer: free text, any JSON object, or JSON that matches a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")  # where llama.cpp and the newer APIs have it

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The schema, wherever it was put."""
        if self.schema_ is not None:
            return self.schema_
        return self.json_schema.schema_ if self.json_schema else ANY_OBJECT if self.type == "json_object" else None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.wanted is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self
