"""Finds OpenTelemetry's exporter, with no slow import of ours, so that its absence is reported at once."""

import importlib
import os
from typing import Any

from aquaserve.system.errors import UserError


def exporter_class() -> Any:
    """The exporter for the protocol that OpenTelemetry's variables name. Raises UserError."""
    variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = next(filter(None, map(os.environ.get, variables)), "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise UserError(f"Traces are sent by grpc or http/protobuf, and not by {protocol!r}. See {variables[0]}.")
    try:
        module = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}.trace_exporter"
        return importlib.import_module(module).OTLPSpanExporter
    except ImportError:
        raise UserError(
            '--otlp-traces-endpoint needs OpenTelemetry, which is an extra: pip install ".[otel]"'
        ) from None
