"""What `serve` makes of its flags, and how it fails before anything is loaded."""

import io
import shlex
import socket
import sys
from dataclasses import replace
from unittest import mock

import pytest
import transformers

from aquaserve.calibration.background import calibrates_beside
from aquaserve.cli.main import main
from aquaserve.config.settings import ChatConfig, EngineConfig, ServerConfig
from aquaserve.frontend.defaults import read_reply_limit, read_sampling_defaults
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.server.http.guards import with_guards
from aquaserve.server.http.statuses import StatusCounts
from aquaserve.system import machine
from aquaserve.tokenizer.loading import load_tokenizer


@pytest.fixture
def serve(tiny, tmp_path, monkeypatch):
    """Runs the command up to the server's start. Gives the config that it would start with, or its status."""
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("aquaserve.server.run.serve", lambda load, config, *_: config)

    def serve(flags, mode="exact"):
        return main(
            ["serve", f"--model={tiny[0]}", "--port=0", *[f"--kv-cache={mode}"] * bool(mode), *shlex.split(flags)]
        )

    return serve


def test_a_command_line_written_for_vllm_reaches_every_setting(serve, tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n", "utf-16", newline="\r\n")
    config = serve(f"""
        --host localhost --api-key k1 k2 --served-model-name a b a --dtype half --revision main
        --chat-template {tmp_path}/chat.jinja --max_model_len 2K --max-num-seqs 3 --max-num-batched-tokens 1k
        --gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1G --no-enable-prefix-caching --enforce-eager
        --hf-overrides '{{"max_position_embeddings": 2048}}' --enable-auto-tool-choice --tool-call-parser hermes
        --reasoning-parser qwen3 --tensor-parallel-size 1 --drain-seconds 0 --stall-seconds 7 --allow-credentials
        --allowed-origins '["https://a.example/"]' --allowed-methods get,post --allowed-headers authorization
    """)
    assert (config.model.dtype, read_spec(config.model.path).max_length) == ("float16", 2048)
    assert config.engine == EngineConfig(
        kv_cache="exact",
        kv_cache_memory_bytes=2**30,
        max_model_len=2048,
        max_num_batched_tokens=1000,
        max_num_seqs=3,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        enforce_eager=True,
        stall_seconds=7,
    )
    assert (config.chat, config.model_names) == (
        ChatConfig("{{ messages }}\n", tool_call_parser="hermes", reasoning_parser="qwen3"),
        ["a", "b"],
    )
    assert config.server == ServerConfig(
        host="localhost",
        port=0,
        served_model_name=("a", "b", "a"),
        api_key=("k1", "k2"),
        drain_seconds=0,
        allowed_origins=("https://a.example/",),
        allowed_methods=("get", "post"),
        allowed_headers=("authorization",),
        allow_credentials=True,
    )
    cors = with_guards(None, config.server, StatusCounts("a"))
    assert (list(cors.allow_origins), list(cors.allow_methods)) == (["https://a.example"], ["GET", "POST"])


def test_the_default_is_loopback_and_another_host_without_a_key_gets_a_warning(serve, tiny, monkeypatch, caplog):
    monkeypatch.setattr("aquaserve.server.http.listener.listen", lambda _: io.BytesIO())
    assert (serve("").server.host, serve("").model_names) == ("127.0.0.1", [str(tiny[0])])
    serve("--host 0.0.0.0 --api-key k")
    assert not caplog.messages
    serve("--host 0.0.0.0")
    assert "no --api-key" in caplog.text


@pytest.fixture
def jobs(monkeypatch):
    """The arguments of each calibration that is waited for."""
    job = mock.MagicMock()
    monkeypatch.setattr("aquaserve.calibration.bundles.CalibrationJob", job)
    return job.call_args_list


def test_a_named_mode_waits_for_a_calibration_of_the_same_overridden_model(serve, jobs):
    config = serve("""--kv-cache adaptive --revision v2 --hf-overrides '{"rope_theta": 5e5}'""")
    (((given, path), _),) = jobs
    assert (given.model, given.model.revision, path) == (config.model, "v2", config.engine.kv_bundle)
    assert not calibrates_beside(config)


@pytest.mark.parametrize(
    ("flags", "gibibytes", "beside"),
    [
        ("", 4, True),
        ("", 3, False),
        ("--kv-cache-memory-bytes 2G", 4, False),
        ("--kv-cache-memory-bytes 2G", 6, True),
        ("--replicas 2", 7, False),
        ("--replicas 2", 9, True),
    ],
)
def test_calibration_comes_first_where_memory_cannot_hold_both(
    serve, jobs, monkeypatch, caplog, flags, gibibytes, beside
):
    monkeypatch.setattr("aquaserve.calibration.first_start.available_memory", lambda: gibibytes << 30)
    monkeypatch.setattr("aquaserve.replicas.run.serve_replicas", lambda config, *_: config)
    config = serve(f"--kernels cpu {flags}", mode=None)
    assert (calibrates_beside(config), not jobs, "calibration comes first" not in caplog.text) == (beside,) * 3


def test_replicas_get_the_same_settings_as_one_server(serve, monkeypatch):
    monkeypatch.setattr("aquaserve.replicas.run.serve_replicas", lambda config, *_: config)
    one = serve("")
    assert serve("--replicas 2 --ray-address auto") == replace(
        one, server=replace(one.server, replicas=2, ray_address="auto")
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model=", "Name a model"),
        ("--ray-address auto", "without --replicas"),
        ("--ssl-keyfile key.pem", "without --ssl-certfile"),
        ("--ssl-certfile absent.pem", "Can't read absent.pem"),
        ("--kv-cache-dir-max-age 1h", "without --kv-cache-dir"),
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
    assert serve("--kernels cpu --dtype bfloat16").model.dtype == "bfloat16"


def test_another_tokenizer_replaces_the_models_and_one_that_is_too_large_is_refused(serve, tiny, tmp_path, capsys):
    other = transformers.AutoTokenizer.from_pretrained(tiny[0], chat_template="{{ 1 }}")
    other.save_pretrained(tmp_path / "other")
    model = serve(f"--tokenizer {tmp_path}/other").model
    assert (load_tokenizer(model.path).chat_template, load_tokenizer(tiny[0]).chat_template) == ("{{ 1 }}", None)
    assert Checkpoint(model.path).fingerprint() == Checkpoint(tiny[0]).fingerprint()
    assert serve(f"""--tokenizer {tmp_path}/other --hf-overrides '{{"vocab_size": 200}}'""") == 1
    assert "301 tokens, but the model knows only 200" in capsys.readouterr().err


def test_the_generation_config_is_the_models_nobodys_or_a_folders(serve, tmp_path):
    for name, fields in (
        ("model", '{"top_k": 7, "max_new_tokens": 3}'),
        ("mine", '{"top_p": 0.5, "max_new_tokens": 9}'),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "generation_config.json").write_text(fields)
    for flag, want in (("auto", (7, 1, sys.maxsize)), ("vllm", (0, 1, sys.maxsize)), (tmp_path / "mine", (0, 0.5, 9))):
        chat = serve(f"--generation-config {flag}").chat
        defaults = read_sampling_defaults(tmp_path / "model", chat)
        assert (defaults.top_k, defaults.top_p, read_reply_limit(chat)) == want
