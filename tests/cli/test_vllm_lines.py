"""Command lines from vLLM's recipes (github.com/vllm-project/recipes) and charts start a real engine, and it answers.

Each has its model swapped and its parallel sizes set to 1. The last flags move it to loopback and a free port.
"""

import shlex

import pytest
import transformers

from aquaserve.cli.main import main
from aquaserve.kv_cache.bundle import save_bundle
from tests.server.live_server import LiveServer

LLAMA_YAML = """\
kv-cache-dtype: fp8
compilation-config: '{"pass_config":{"fuse_allreduce_rms":true}}'
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
"""
LINES = {
    "GLM-4.5": "--tensor-parallel-size 1 --tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice",
    "Ministral 3": """--tokenizer_mode mistral --config_format mistral --load_format mistral --enable-auto-tool-choice
        --tool-call-parser mistral --reasoning-parser mistral""",
    "gpt-oss on ROCm": """--tensor-parallel-size=1 --attention-backend ROCM_AITER_UNIFIED_ATTN
        -cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True --gpu-memory-utilization 0.95
        --block-size=64""",
    "gpt-oss on TPU": """--host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 1 --data-parallel-size 1
        --max-model-len 9216 --max-num-batched-tokens 16384 --max-num-seqs 2048 --gpu-memory-utilization 0.86
        --kv-cache-dtype fp8 --load-format runai_streamer --no-enable-prefix-caching --async-scheduling""",
    "Qwen3-Coder": """--trust-remote-code --max-model-len 131072 --enable-expert-parallel --data-parallel-size 1
        --enable-auto-tool-choice --tool-call-parser qwen3_coder""",
    "Qwen3-Next": "--tensor-parallel-size 1 --served-model-name qwen3-next --enable-prefix-caching",
    "Qwen3.5": """-dp 1 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm
        --reasoning-parser qwen3 --enable-prefix-caching""",
    "Qwen3": """--trust-remote-code -tp 1 --disable-log-requests --swap-space 32 --distributed-executor-backend mp
        --max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching --gpu-memory-utilization 0.8""",
    "Llama 3.3": "--config llama.yaml --tensor-parallel-size 1",
    "vLLM's Helm chart": """--served-model-name opt-125m --enforce-eager --dtype bfloat16 --block-size 16
        --host 0.0.0.0 --port 8000""",
}


@pytest.fixture(scope="module")
def model(make_model, tiny, calibrate_tiny):
    folder, _ = make_model(num_hidden_layers=1, vocab_size=303, max_position_embeddings=131072)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny[0])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    save_bundle(calibrate_tiny(folder), folder / "bundle")
    return folder


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_a_recipes_command_line_starts(line, model, tmp_path, monkeypatch, caplog):
    def serve(load, config, process):
        with LiveServer(load, None, config=config, process=process) as server:
            body = {"model": config.model_names[0], "messages": [{"role": "user", "content": "Hi"}], "min_tokens": 3}
            reply = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 3}).json()
            assert (reply["usage"]["completion_tokens"], server.engine.info.cache_mode) == (3, "adaptive")
        return 0

    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama.yaml").write_text(LLAMA_YAML)
    monkeypatch.setenv("AQUASERVE_KV_BUNDLE", str(model / "bundle"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("aquaserve.server.run.serve", serve)
    assert main(["serve", str(model), *shlex.split(line), "--host", "127.0.0.1", "--port", "0"]) == 0
    assert ("--kv-cache-dtype fp8 changes nothing" in caplog.text) == ("fp8" in line or "yaml" in line)
