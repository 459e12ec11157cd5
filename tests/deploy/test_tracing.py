"""Spans reach otel-tui, which is the OpenTelemetry Collector with a screen, and have what vLLM's have."""

import os
import pty
import re
import select
import socket
import subprocess
import termios

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.server.live_server import LiveServer, eventually
from tests.server.scripted_engine import FAILS, ScriptedEngine

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_trace_reaches_a_real_collector(tool, folder, monkeypatch, protocol):
    grpc, http, (screen, terminal), shown = free_port(), free_port(), pty.openpty(), bytearray()
    termios.tcsetwinsize(terminal, (50, 250))
    command = [tool("otel-tui"), "--host=127.0.0.1", f"--grpc={grpc}", f"--http={http}", "--disable-internal-metrics"]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    endpoint = f"grpc://127.0.0.1:{grpc}" if protocol == "grpc" else f"http://127.0.0.1:{http}/v1/traces"

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return text in re.sub(rb"\x1b[\[(][\d;?]*\w", b"", shown)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    in_its_own_terminal = ["setsid", "--ctty", *command]
    with subprocess.Popen(in_its_own_terminal, **streams, env=os.environ | {"TERM": "xterm"}) as collector:
        try:
            eventually(lambda: not shows(b"llm_request") and listens(grpc) and listens(http), 60)
            with LiveServer(ScriptedEngine, folder, otlp_traces_endpoint=endpoint) as server:
                server.complete("Hello")
                eventually(lambda: shows(b"llm_request") and shows(b"aquaserve"), 60)
        finally:
            collector.kill()
            os.close(screen)
            os.close(terminal)


def test_a_span_joins_its_callers_trace_and_has_its_stages_and_no_text(folder, monkeypatch, caplog):
    caplog.set_level("INFO", "aquaserve")
    exporter = InMemorySpanExporter()
    monkeypatch.setattr("aquaserve.server.http.tracing.exporter_class", lambda: lambda endpoint: exporter)
    with LiveServer(ScriptedEngine, folder, otlp_traces_endpoint="memory") as server:
        reply = server.complete("a secret", extra_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        server.http.post("/v1/completions", json={"prompt": "a", "seed": FAILS})
    *stages, request, failed = exporter.get_finished_spans()
    assert (f"{request.context.trace_id:032x}", f"{request.parent.span_id:016x}") == (TRACE, PARENT)
    assert [(span.name, span.parent) for span in stages] == [
        (name, request.context) for name in ("queue", "prefill", "decode")
    ]
    times = [
        request.start_time,
        *(time for span in stages for time in (span.start_time, span.end_time)),
        request.end_time,
    ]
    assert times == sorted(times)
    usage = {
        "gen_ai.usage.prompt_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.completion_tokens": reply.usage.completion_tokens,
    }
    assert dict(request.attributes).items() >= (usage | {"gen_ai.request.id": reply.id}).items()
    assert (request.status.is_ok, failed.status.is_ok) == (True, False)
    assert "secret" not in request.to_json() and f"trace_id={TRACE}" in caplog.text
