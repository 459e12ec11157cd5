"""Flags and variables, as operators of vLLM write them."""

import argparse
import os
import re
import runpy
import shlex

import pytest

from aquaserve.cli.main import COMMANDS, make_parser
from aquaserve.cli.parser import CommandParser
from aquaserve.config.settings import Config
from aquaserve.config.vllm_flags import notices

PARSER = make_parser()


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AQUASERVE_", "VLLM_"))]:
        monkeypatch.delenv(name)


def parse(line):
    return PARSER.parse_args(shlex.split(line))


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        with pytest.raises(SystemExit, match="2"):
            parse(line)
        (error,) = capsys.readouterr().err.splitlines()
        return error

    return refuse


def actions_of(command):
    parser = CommandParser()
    COMMANDS[command].add_arguments(parser)
    return [action for action in parser._actions if action.option_strings and action.dest != "help"]


def test_underscores_in_a_flag_are_dashes_and_its_value_is_left_alone():
    args = parse("serve --max_model_len 2K --served_model-name=a_b --no_enable_prefix_caching -- --my_model")
    assert (args.max_model_len, args.served_model_name, args.enable_prefix_caching) == (2048, ["a_b"], False)
    assert args.model == "--my_model"


@pytest.mark.parametrize("line", ["m --port 1", "--port 1 m", "--model m --port 1", "--port 1 --model=m"])
def test_the_model_is_a_word_or_a_flag(line):
    assert parse(f"serve {line}").model == "m"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_reads_its_variable(command, monkeypatch, capsys):
    """Whatever a flag makes of the value 1, be it a setting or a refusal, its variable makes the same."""
    required = {"eval": "--text=t", "convert": "m --out=o", "run-batch": "--input-file=i --output-file=o"}.get(
        command, ""
    ).split()

    def outcome(words):
        try:
            return parse(" ".join([command, *words]))
        except SystemExit:
            return re.sub(r"error: (argument )?\S+", "", capsys.readouterr().err)

    for action in actions_of(command):
        flag = action.option_strings[0]
        others = [word for word in required if not word.startswith(f"{flag}=")]
        expected = outcome([*others, flag if action.nargs == 0 else f"{flag}=1"])
        with monkeypatch.context() as patch:
            patch.setenv("AQUASERVE_" + flag[2:].upper().replace("-", "_"), "1")
            assert outcome(others) == expected, flag


def test_a_flag_overrides_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    variables = {"MODEL": "a", "PORT": "1", "API_KEY": "x y\n", "ENABLE_PREFIX_CACHING": "False", "KV_BITS": ""}
    for name, value in variables.items():
        monkeypatch.setenv(f"AQUASERVE_{name}", value)
    for line, expected in [
        ("serve", ("a", 1, ["x", "y"], False, None)),
        ("serve b --port 2 --api_key z --enable-prefix-caching", ("b", 2, ["z"], True, None)),
    ]:
        args = parse(line)
        assert (args.model, args.port, args.api_key, args.enable_prefix_caching, args.kv_bits) == expected


def test_a_flag_overrides_the_variable_of_one_that_it_excludes(monkeypatch):
    parser = CommandParser()
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--rate")
    group.add_argument("--users")
    monkeypatch.setenv("AQUASERVE_RATE", "1")
    assert parser.parse_args(["--users", "2"]) == argparse.Namespace(rate=None, users="2")


def test_vllms_variable_for_the_key_counts_unless_ours_is_set(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs\n")
    assert parse("serve m").api_key == ["theirs"]
    monkeypatch.setenv("AQUASERVE_API_KEY", "ours")
    assert parse("serve m").api_key == ["ours"]


def test_the_variable_that_kubernetes_makes_for_a_service_is_not_our_port(monkeypatch):
    monkeypatch.setenv("AQUASERVE_PORT", "tcp://127.0.0.1:80")
    assert parse("serve m").port == 8000


@pytest.mark.parametrize(("name", "value"), [("PORT", "http"), ("ENFORCE_EAGER", "maybe"), ("API_KEY", " ")])
def test_a_bad_variable_is_named(monkeypatch, refusal, name, value):
    monkeypatch.setenv(f"AQUASERVE_{name}", value)
    assert f"error: AQUASERVE_{name}: " in refusal("serve m")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data_parallel_size 2", "--replicas runs copies"),
        ("--tensor_parallel_size 0", "from 1 to"),
        ("-pp 4", "only 1 is accepted"),
        ("-q gguf", "'gguf' is not supported"),
        ("--enable-lora", "LoRA is not supported"),
        ("--lora-modules a=b c=d", "LoRA is not supported"),
        ("--speculative-model a", "--speculative-config"),
        ("--kv-cache-dtype int2", "--kv-cache and --kv-bits"),
        ("--tool-call-parser kimi_k2", "hermes"),
        ("--hf-overrides [1]", "not a JSON object"),
        ("--allowed-origins [*]", "not a list"),
        ("--gpu-memory-utilization 90", "from 0.01 to 1"),
        ("--max-model-length 9", "Did you mean --max-model-len?"),
        ("--api-key ''", "not empty"),
    ],
)
def test_what_we_lack_is_refused_by_name_in_one_line(refusal, flags, cause):
    assert cause in refusal(f"serve m {flags}")


@pytest.mark.parametrize("flags", ["--api-keys secret", "--apikey=secret", "--api-key secreté", "--hf-token secreté"])
def test_no_refusal_shows_a_key(refusal, flags):
    assert "secret" not in refusal(f"serve m {flags}")


def test_flags_that_ask_for_nothing_change_nothing():
    line = "-tp 1 --trust_remote_code --swap-space 4 --no-enable-lora --no-enable-log-requests --max-model-len -1"
    args = parse(f"serve m {line} --kv-cache-dtype auto --enable-auto-tool-choice")
    assert vars(args).items() >= vars(parse("serve m")).items()


def test_every_bad_flag_is_reported_at_once(monkeypatch, capsys):
    monkeypatch.setenv("AQUASERVE_KV_BITS", "99")
    with pytest.raises(SystemExit, match="2"):
        parse("serve m --port x -pp 2 --enable-lora --colour red -z --dtype int3")
    lines = capsys.readouterr().err.splitlines()
    named = "AQUASERVE_KV_BITS", "--port", "--pipeline-parallel-size", "--enable-lora", "--dtype", "--colour", "-z"
    assert all(name in line for name, line in zip(named, lines, strict=True))


def test_a_config_file_yields_to_the_command_line_and_overrides_variables(tmp_path, monkeypatch):
    text = """
        model: from-file
        host: "::1"
        port: 1
        api_key: [a, b]
        served-model-name: [c, d]
        enable-prefix-caching: false
        no-enforce-eager: false
        allowed-origins: ["*"]
        hf-overrides: {rope_theta: 5}
        default-chat-template-kwargs.enable_thinking: false
        max-model-len: 32k
        revision:
    """
    (tmp_path / "c.yaml").write_text(text, "utf-16", newline="\r\n")
    monkeypatch.setenv("AQUASERVE_HOST", "0.0.0.0")
    args = parse(f"serve --port 2 --config {tmp_path}/c.yaml --served-model-name e")
    assert (args.model, args.host, args.port, args.api_key, args.served_model_name) == (
        "from-file",
        "::1",
        2,
        ["a", "b"],
        ["e"],
    )
    assert (args.enable_prefix_caching, args.enforce_eager, args.allowed_origins) == (False, True, ("*",))
    assert (args.hf_overrides, args.default_chat_template_kwargs) == ({"rope_theta": 5}, {"enable_thinking": False})
    assert (args.max_model_len, args.revision, parse(f"serve m --config={tmp_path}/c.yaml").model) == (32000, None, "m")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: http", "c.yaml, port: 'http' is not a whole number"),
        ("enforce-eager: perhaps", "c.yaml, enforce-eager: 'perhaps'"),
        ("max-model-length: 9", "Did you mean --max-model-len?"),
        ("- port", "a flag's name and its value"),
        ("port: 1\napi-key: [secret", "line 2, is not valid YAML"),
    ],
)
def test_a_fault_in_a_config_file_is_placed(refusal, tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    error = refusal(f"serve m --config {tmp_path}/c.yaml")
    assert cause in error and "secret" not in error


def test_dotted_flags_build_a_json_value():
    line = """--speculative-config.method ngram --speculative_config.num-speculative-tokens=3 -O3
        --hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c True"""
    args = parse(f"serve org/m.5 {line}")
    assert (args.model, args.speculative_config.tokens, args.hf_overrides) == ("org/m.5", 3, {"a": {"b": 1, "c": True}})


def test_flags_that_change_nothing_get_a_notice():
    assert not notices(vars(parse("serve m -tp 1 --kv-cache-dtype auto --no-enable-lora")))
    ignored, substituted = notices(vars(parse("serve m --swap-space 4 --no-async-scheduling --kv-cache-dtype fp8")))
    assert "--swap-space, --async-scheduling" in ignored and "--kv-cache exact" in substituted


def test_keys_stay_out_of_the_settings_repr():
    config = Config.from_settings(vars(parse("serve m --api-key secret --hf-token secret")))
    assert config.server.api_key == ("secret",)
    assert "secret" not in repr(config)


def test_the_manuals_tables_are_those_that_the_settings_make_today(pytestconfig):
    """If this fails, run `make docs`."""
    manual = pytestconfig.rootpath / "docs" / "flags.md"
    rewrite = runpy.run_path(str(manual.with_name("write_flags.py")))["rewrite"]
    text = manual.read_text()
    assert rewrite(text.replace("| 256 |", "| 1 |")) == text
    assert all(f"| `aquaserve {command}" in text for command in COMMANDS)
    for command in ("serve", "calibrate", "eval", "convert"):
        assert [one for one in actions_of(command) if f"{one.option_strings[0][2:]}`" not in text] == []
