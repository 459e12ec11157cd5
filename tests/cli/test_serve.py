"""What `serve` makes of its flags, and how it fails before anything is loaded."""

import shlex
import socket
import subprocess
from dataclasses import replace

import pytest

from aquaserve.cli.main import main, make_parser
from aquaserve.cli.options import model_config
from aquaserve.engine.config import EngineConfig
from aquaserve.models.families.registry import read_spec
from aquaserve.server.config import ServerConfig
from aquaserve.system import machine


@pytest.fixture
def serve(tiny, tmp_path, monkeypatch):
    """Runs the command up to the server's start. Gives the three configs that it would start with, or its status."""
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("aquaserve.server.run.serve", lambda *configs: configs)
    return lambda flags: main(["serve", f"--model={tiny[0]}", "--port=0", "--kv-cache=exact", *shlex.split(flags)])


def test_a_command_line_written_for_vllm_reaches_every_setting(serve, tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n", "utf-16", newline="\r\n")
    model, engine, server = serve(f"""
        --host localhost --api-key k1 k2 --served-model-name a b a --dtype half --revision main
        --chat-template {tmp_path}/chat.jinja --max_model_len 2K --max-num-seqs 3 --max-num-batched-tokens 1k
        --gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1G --no-enable-prefix-caching --enforce-eager
        --hf-overrides '{{"max_position_embeddings": 2048}}' --enable-auto-tool-choice --tool-call-parser hermes
        --reasoning-parser qwen3 --tensor-parallel-size 1 --drain-seconds 0 --stall-seconds 7 --allow-credentials
        --allowed-origins '["https://a.example/"]' --allowed-methods get,post --allowed-headers authorization
    """)
    assert (model.dtype, read_spec(model.path).max_length) == ("float16", 2048)
    sizes = EngineConfig(form="exact", cache_bytes=2**30, max_model_len=2048, max_num_batched_tokens=1000)
    assert engine == replace(
        sizes, max_num_seqs=3, prefix_caching=False, gpu_memory_utilization=0.5, enforce_eager=True
    )
    assert server == ServerConfig(
        "a",
        str(tiny[0]),
        "localhost",
        0,
        drain_seconds=0,
        stall_seconds=7,
        chat_template="{{ messages }}\n",
        tool_parser="hermes",
        reasoning_parser="qwen3",
        aliases=("b",),
        api_keys=("k1", "k2"),
        allowed_origins=("https://a.example",),
        allowed_methods=("GET", "POST"),
        allowed_headers=("authorization",),
        allow_credentials=True,
    )


def test_the_default_is_loopback_and_another_host_without_a_key_gets_a_warning(serve, tiny, monkeypatch, caplog):
    monkeypatch.setattr("aquaserve.server.run.check_address", lambda _: None)
    assert serve("")[2] == ServerConfig(str(tiny[0]), str(tiny[0]), "127.0.0.1", 0)
    serve("--host 0.0.0.0 --api-key k")
    assert not caplog.messages
    serve("--host 0.0.0.0")
    assert "no --api-key" in caplog.text


def test_the_calibration_that_serve_starts_is_of_the_same_overridden_model(serve, monkeypatch):
    started = []

    def start_child(module, arguments, **_):
        started.append(make_parser().parse_args(arguments))
        return subprocess.Popen(["true"])

    monkeypatch.setattr("aquaserve.calibration.bundles.start_child", start_child)
    model, engine, _ = serve("""--kv-cache adaptive --revision v2 --hf-overrides '{"rope_theta": 5e5}'""")
    (child,) = started
    assert (model_config(child), child.revision, child.out) == (model, "v2", engine.bundle)


def test_replicas_get_the_same_settings_as_one_server(serve, monkeypatch):
    monkeypatch.setattr("aquaserve.replicas.run.serve_replicas", lambda *given: given)
    assert serve("--replicas 2 --ray-address auto") == (*serve(""), 2, "auto")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model=", "Name a model"),
        ("--ray-address auto", "without --replicas"),
        ("--chat-template chatml.jinja", "Can't read chatml.jinja"),
        ("""--hf-overrides '{"hidden_act": "gelu"}'""", "'gelu' is not supported"),
        ("""--hf-overrides '{"rope_scaling": "yarn"}'""", "must be JSON objects"),
        ("""--hf-overrides '{"rope_scaling": {"rope_type": "yarn"}}'""", "factor"),
        ("""--hf-overrides '{"rope_theta": "big"}'""", "--hf-overrides"),
        ("""--hf-overrides '{"num_attention_heads": 0}'""", "config.json"),
    ],
)
def test_a_mistake_gets_one_line(serve, capsys, flags, cause):
    assert serve(flags) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert cause in error


def test_a_port_in_use_is_found_before_the_model_is_looked_for(serve, capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert serve(f"--model ./none --port {port}") == 1
    assert capsys.readouterr().err.endswith(f"127.0.0.1 port {port}: address already in use.\n")


def test_weights_past_the_containers_limit_are_refused_before_they_are_loaded(
    serve, tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(3 * tiny[1].num_parameters()))
    assert serve("--kernels cpu") == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert "weights need 1 MiB" in error and "--dtype bfloat16" in error
    assert serve("--kernels cpu --dtype bfloat16")[0].dtype == "bfloat16"
