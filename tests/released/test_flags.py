"""Every flag of the release is still accepted, in each of its spellings and with each kind of value.

A command is given a model folder that is empty, or `bench` a port where nothing listens. If it gets as far as saying
so, it has accepted its flags. `--help` would not show that, since argparse prints it despite an unknown flag.
"""

import socket

import pytest

import aquaserve
from tests.released.command import attempt, run, variable_of

SWITCH = ()
SIZES = ("67108864", "67108864B", "64000k", "65536K", "64m", "64M", "64MB", "64MiB", "1.5g", "1.5 GiB", "1T")
LISTS = ("*", "a,b", "a b", '["a", "b"]')

# Each flag, with values that the release took.
MODEL = {
    "--model": ("{empty}",),
    "--revision": ("main",),
    "--hf-overrides": ("{}", '{"rope_theta": 1e6}'),
    "--dtype": ("auto", "bfloat16", "float16", "float32", "half", "fp16", "bf16", "float", "fp32"),
    "--kernels": ("auto", "cpu", "triton", "reference"),
}
CODING = {"--kv-bits": ("1", "2.25", "8"), "--kv-method": ("fisher", "paper"), "--kv-max-loss": ("0.5%", "0.02")}
SERVE = {
    "--host": ("127.0.0.1", "localhost"),
    "--port": ("0",),
    "--served-model-name": ("a",),
    "--api-key": ("key", "key\n"),
    "--allowed-origins": LISTS,
    "--allowed-methods": LISTS,
    "--allowed-headers": LISTS,
    "--allow-credentials": SWITCH,
    "--chat-template": ("{{ messages }}",),
    "--tool-call-parser": ("hermes", "llama3_json", "granite"),
    "--reasoning-parser": ("qwen3", "deepseek_r1"),
    "--drain-seconds": ("0", "0.5", "86400"),
    "--stall-seconds": ("1", "1.5", "86400"),
    "--replicas": ("1", "1024"),
    "--ray-address": ("{closed}",),
    "--max-model-len": ("512", "1k", "1K", "auto", "-1"),
    "--max-num-seqs": ("1", "1048576"),
    "--max-num-batched-tokens": ("1", "2k", "1M"),
    "--gpu-memory-utilization": ("0.01", "1"),
    "--enforce-eager": SWITCH,
    "--kv-cache": ("adaptive", "aqua", "direct", "exact"),
    "--kv-cache-memory-bytes": SIZES,
    "--kv-host-memory-bytes": ("0", *SIZES),
    "--kv-cache-dir": ("pages",),
    "--kv-cache-dir-bytes": SIZES,
    "--enable-prefix-caching": SWITCH,
    "--kv-bundle": ("model.bundle",),
}
VLLM_IGNORED = {
    "--async-scheduling": SWITCH,
    "--disable-custom-all-reduce": SWITCH,
    "--disable-fastapi-docs": SWITCH,
    "--disable-log-requests": SWITCH,
    "--disable-log-stats": SWITCH,
    "--disable-uvicorn-access-log": SWITCH,
    "--enable-auto-tool-choice": SWITCH,
    "--enable-chunked-prefill": SWITCH,
    "--enable-log-requests": SWITCH,
    "--enable-prompt-tokens-details": SWITCH,
    "--enable-request-id-headers": SWITCH,
    "--enable-tokenizer-info-endpoint": SWITCH,
    "--trust-remote-code": SWITCH,
    "--block-size": ("16",),
    "--distributed-executor-backend": ("mp", "ray"),
    "--max-log-len": ("100",),
    "--swap-space": ("4",),
    "--uvicorn-log-level": ("warning",),
}
# The release refused any other value of these, and every value of vLLM's other flags. A later one may accept them.
VLLM_REFUSED = {
    "--tensor-parallel-size": ("1",),
    "--pipeline-parallel-size": ("1",),
    "--data-parallel-size": ("1",),
    "--cpu-offload-gb": ("0",),
    "--quantization": ("None",),
    "--load-format": ("auto", "safetensors"),
    "--kv-cache-dtype": ("auto",),
    "--task": ("auto", "generate"),
    "--runner": ("auto", "generate"),
    "--tokenizer-mode": ("auto", "hf"),
    "--chat-template-content-format": ("auto", "string"),
    "--generation-config": ("auto",),
    "--seed": ("0",),
    "--max-logprobs": ("20",),
    "--scheduling-policy": ("fcfs",),
}
VLLM_ONLY_OFF = ("--enable-lora", "--enable-expert-parallel")
VLLM_SHORT = {"-tp": "1", "-pp": "1", "-dp": "1", "-q": "None"}
EVAL = {
    "--kv-bundle": ("model.bundle",),
    "--text": ("prompts.txt",),
    "--context": ("2", "2147483648"),
    "--tokens": ("2", "2147483648"),
    "--facts": ("0", "1000000"),
    "--compare": ("other.bundle",),
    "--plot": ("loss.png", "loss.svg", "loss.pdf"),
    "--json": SWITCH,
}
DOCTOR = {
    "--kv-cache-memory-bytes": SIZES,
    "--gpu-memory-utilization": ("0.01", "1"),
    "--context": ("512", "8K"),
    "--max-model-len": ("512", "8K"),
    "--kv-bits": ("1", "2.25", "8"),
}
BENCH = {
    "--url": ("http://{closed}", "http://{closed}/v1"),
    "--model": ("a",),
    "--api-key": ("key",),
    "--endpoint": ("chat", "completions"),
    "--workload": ("chat", "documents", "shared-prefix", "turns"),
    "--prompts": ("prompts.txt",),
    "--input-tokens": ("1", "10000000"),
    "--output-tokens": ("1", "10000000"),
    "--prefix-tokens": ("0", "10000000"),
    "--turns": ("1", "1000"),
    "--spread": ("50%", "0.5"),
    "--tokenizer": ("{model}", "{model}/tokenizer.json"),
    "--seed": ("0", "-1"),
    "--concurrency": ("1", "65536"),
    "--rate": ("0.001", "100000"),
    "--sweep": SWITCH,
    "--requests": ("1", "10000000"),
    "--duration": ("0.001", "1000000"),
    "--timeout": ("30.5", "1000000"),
    "--target-first-token": ("0.001", "1000000"),
    "--target-per-token": ("0.001", "1000000"),
    "--output": ("report",),
}
FLAGS = {
    "serve": MODEL | CODING | SERVE | VLLM_IGNORED | VLLM_REFUSED,
    "calibrate": MODEL | CODING | {"--data": ("prompts.txt",), "--out": ("model.bundle",)},
    "eval": MODEL | CODING | EVAL,
    "convert": {"--out": ("aoe",), "--d-low": ("2",), "--data": ("prompts.txt",), "--tokens": ("256", "16777216")},
    "bench": BENCH,
    "doctor": MODEL | DOCTOR,
}

LEAST = {
    "serve": "{empty} --port 0 --kv-cache adaptive",
    "calibrate": "{empty}",
    "eval": "{empty} --text prompts.txt",
    "convert": "{empty} --out aoe",
    "bench": "--url http://{closed}",
    "doctor": "{empty}",
}
NEEDS = {"--ray-address": ("--replicas", "1"), "--kv-cache-dir-bytes": ("--kv-cache-dir", "pages")}
# These take any text, so a bad value can't show that their variables are read. The tests that run commands use them.
ANY_TEXT = {
    *("--model", "--revision", "--host", "--served-model-name", "--api-key", "--chat-template", "--ray-address"),
    *("--allowed-origins", "--allowed-methods", "--allowed-headers", "--kv-cache-dir", "--kv-bundle", "--data"),
    *("--out", "--text", "--compare", "--plot", "--url", "--prompts", "--tokenizer", "--output"),
    *(flag for flag, values in VLLM_IGNORED.items() if values),
}


@pytest.fixture
def accepts(model, tmp_path, monkeypatch):
    """Whether a command gets past these flags and variables."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "prompts.txt").write_text("Name three fish.\n")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        places = {"{empty}": tmp_path / "empty", "{closed}": "{}:{}".format(*reserved.getsockname()), "{model}": model}

        def fill(word):
            for name, place in places.items():
                word = word.replace(name, str(place))
            return word

        def accepts(command, *words, variables=None):
            least = LEAST[command].split()
            status, _, err = attempt(command, *map(fill, [*least, *words]), variables=variables)
            return status == 1 and fill("{closed}" if command == "bench" else "{empty}") in err

        yield accepts


def underscored(flag):
    return "--" + flag.removeprefix("--").replace("-", "_")


@pytest.mark.parametrize("command", FLAGS)
def test_a_flag_that_does_not_exist_is_not_accepted(accepts, command):
    assert accepts(command)
    assert not accepts(command, "--no-such-flag")
    assert not accepts(command, "--no-such-flag", "1")


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_takes_its_values_after_a_space_or_an_equals_sign_and_with_underscores(accepts, command):
    lines = []
    for flag, values in FLAGS[command].items():
        if values == SWITCH:
            lines += [(flag,), (underscored(flag),)]
        else:
            needs = NEEDS.get(flag, ())
            lines += [(flag, value, *needs) for value in values] + [(f"{underscored(flag)}={values[0]}", *needs)]
    assert [line for line in lines if not accepts(command, *line)] == []


def test_every_switch_of_serve_has_a_form_that_turns_it_off(accepts):
    switches = [*(flag for flag, values in FLAGS["serve"].items() if values == SWITCH), *VLLM_ONLY_OFF]
    off = [f"--no-{flag.removeprefix('--')}" for flag in switches]
    assert [flag for flag in [*off, *map(underscored, off)] if not accepts("serve", flag)] == []


@pytest.mark.parametrize(("flag", "value"), VLLM_SHORT.items())
def test_the_short_names_of_vllm_are_accepted(accepts, flag, value):
    assert accepts("serve", flag, value)
    assert accepts("serve", f"{flag}={value}")


@pytest.mark.parametrize("command", FLAGS)
def test_every_variable_whose_value_is_checked_is_read_and_its_flag_overrides_it(accepts, command):
    faults = []
    for flag, values in FLAGS[command].items():
        if flag in ANY_TEXT or flag in LEAST[command].split():
            continue
        variable, words = variable_of(flag), (flag, *values[:1], *NEEDS.get(flag, ()))
        good, bad = {variable: values[0] if values else "1"}, {variable: "nonsense"}
        outcomes = (
            accepts(command, *NEEDS.get(flag, ()), variables=good),
            accepts(command, *NEEDS.get(flag, ()), variables=bad),
            accepts(command, *words, variables=bad),
        )
        if outcomes != (True, False, True):
            faults.append((variable, outcomes))
    assert faults == []


@pytest.mark.parametrize(
    ("command", "variable", "value"),
    [
        ("serve", "VLLM_API_KEY", "clé"),
        ("serve", "AQUASERVE_RAY_ADDRESS", "needs --replicas"),
        ("bench", "AQUASERVE_TOKENIZER", "empty"),
    ],
)
def test_a_variable_whose_value_cannot_be_used_stops_the_command(accepts, command, variable, value):
    assert not accepts(command, variables={variable: value})


@pytest.mark.parametrize("flag", VLLM_ONLY_OFF)
@pytest.mark.parametrize("word", ["0", "false", "no", "off", "OFF", ""])
def test_a_variable_turns_a_switch_off_with_any_of_its_words(accepts, flag, word):
    assert accepts("serve", variables={variable_of(flag): word})


@pytest.mark.parametrize("word", ["1", "true", "yes", "on", "ON"])
def test_a_variable_turns_a_switch_on_with_any_of_its_words(accepts, word):
    assert accepts("bench", variables={"AQUASERVE_SWEEP": word})
    assert not accepts("bench", variables={"AQUASERVE_SWEEP": word, "AQUASERVE_RATE": 1})  # they exclude each other


@pytest.mark.parametrize("command", FLAGS)
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_every_command_has_help(command, flag):
    assert command in run(flag)
    assert next(iter(FLAGS[command])) in run(command, flag)


def test_the_version_is_the_packages():
    assert run("--version").split() == ["aquaserve", aquaserve.__version__]
