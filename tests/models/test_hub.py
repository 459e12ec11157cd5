"""The real hub client, against a hub of our own on loopback."""

import hashlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from aquaserve.config.settings import ModelConfig
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.hub import locate, locate_config, locate_model
from aquaserve.system.errors import UserError

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "a" * 40: "a" * 40, "b" * 40: "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """acme/tiny is sound, and each other name has the fault that it says."""

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").split("/")
        (_, _, name, route, revision), file = [*parts, *[""] * 5][:5], "/".join(parts[5:])
        if self.server.hangs and route != "resolve":
            return self.server.hangs.wait(60)
        files = {"model.gguf": b"x"} if name == "gguf" else dict(self.server.files)
        if name == "mamba":
            files["config.json"] = b'{"model_type": "mamba"}'
        self.server.asked.append(file)
        self.server.keys.add(self.headers.get("Authorization"))
        if name == "gated":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if name not in ("tiny", "gguf", "mamba", "cut"):
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := (COMMITS | self.server.moved).get(revision or "main")):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if route == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": etag(data)} for path, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if route != "resolve":
            siblings = [{"rfilename": path} for path in files]
            return self.reply(200, json.dumps({"id": f"acme/{name}", "sha": commit, "siblings": siblings}).encode())
        if file not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if name == "cut" and file == "model.safetensors" and self.command == "GET":
            return None  # the connection closes with no reply
        return self.reply(200, files[file], {"X-Repo-Commit": commit, "ETag": etag(files[file])})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


def point_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in tiny[0].iterdir()} | {"merges.txt": b"x"}
        server.asked, server.moved, server.hangs, server.keys = [], {}, None, set()
        point_at(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def unplug(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, deaf.getsockname()[1])


def test_a_revision_picks_the_snapshot(hub):
    folders = locate("acme/tiny"), locate("acme/tiny", "v2")
    assert [folder.name for folder in folders] == [COMMITS["main"], COMMITS["v2"]]
    assert (folders[1] / "model.safetensors").read_bytes() == hub.files["model.safetensors"]


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("acme/tyni", None, "neither a folder nor a model on the hub. If it is private, set HF_TOKEN"),
        ("/no/such/folder", None, "neither a folder nor a model"),
        ("x" * 300, None, "neither a folder nor a model"),
        ("acme/gated", None, "is gated. Accept its terms"),
        ("acme/tiny", "v3", "no branch, tag or commit named v3"),
        ("acme/gguf", None, "no config.json"),
        ("acme/cut", None, "Can't download acme/cut"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line_with_the_cause(hub, name, revision, cause):
    with pytest.raises(UserError, match=f"^[^\n]*{cause}[^\n]*$"):
        locate(name, revision)


def test_a_mistyped_name_is_answered_with_the_cached_one(hub):
    locate("acme/tiny")
    with pytest.raises(UserError, match=r"Did you mean acme/tiny\?"):
        locate("acme/tinny")


def test_a_model_that_we_cannot_run_is_refused_before_its_weights_are_fetched(hub):
    with pytest.raises(UserError, match="'mamba' are not supported"):
        locate("acme/mamba")
    assert "config.json" in hub.asked
    assert "model.safetensors" not in hub.asked


def test_with_no_network_and_no_copy_the_one_line_is_all_that_is_said(unplug, caplog):
    unplug()
    with pytest.raises(UserError, match="could not be fetched"):
        locate("acme/tiny")
    assert not caplog.messages


def test_with_no_network_a_cached_model_is_used_if_it_has_what_we_need(unplug):
    folder = locate("acme/tiny")
    unplug()
    assert locate("acme/tiny") == folder
    (folder / "merges.txt").unlink()
    assert locate("acme/tiny") == folder
    (folder / "model.safetensors").unlink()
    for revision in (None, "v2"):
        with pytest.raises(UserError, match="not wholly cached, and could not be fetched"):
            locate("acme/tiny", revision)


def test_a_cached_model_starts_after_the_hub_has_moved_on_and_gone_down(hub, unplug, caplog):
    folder = locate("acme/tiny")
    for reference in folder.parents[1].glob("refs/*.*"):  # as if another program had fetched it
        reference.unlink()
    hub.moved = {"main": COMMITS["v2"]}
    assert locate_config("acme/tiny").name == COMMITS["v2"]  # as `doctor` does
    unplug()
    assert locate("acme/tiny") == folder
    assert "cached copy of acme/tiny at aaaaaaaa" in caplog.text


def test_a_hub_that_never_answers_is_given_up_on(hub, monkeypatch):
    folder, hub.hangs = locate("acme/tiny"), threading.Event()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with ThreadPoolExecutor() as pool:
        try:
            assert pool.submit(locate, "acme/tiny").result(20) == folder
        finally:
            hub.hangs.set()


def test_the_shards_that_the_index_names_and_all_templates_are_fetched_and_no_other_weights(hub):
    weights = hub.files.pop("model.safetensors")
    wanted = {"part-a.safetensors": weights, "additional_chat_templates/tool_use.jinja": b"x"}
    wanted["model.safetensors.index.json"] = json.dumps({"weight_map": {"x": "part-a.safetensors"}}).encode()
    others = dict.fromkeys(("consolidated.safetensors", "model-fp32.safetensors", "original/params.json"), b"y")
    hub.files |= wanted | others
    folder = locate("acme/tiny")
    assert {name: (folder / name).read_bytes() for name in wanted} == wanted
    assert len(Checkpoint(folder)) and not others.keys() & set(hub.asked)


def test_a_download_folder_a_token_and_a_tokenizers_revision_are_used_also_with_no_hub(
    hub, unplug, tmp_path, monkeypatch
):
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "ours"))
    config = ModelConfig("acme/tiny", tokenizer_revision="v2", download_dir=tmp_path / "models", hf_token="hf_1")
    folder = locate_model(config).path
    assert hub.keys == {"Bearer hf_1"} and not (tmp_path / "hub").exists()
    snapshots = tmp_path / "models/models--acme--tiny/snapshots"
    sources = [(folder / name).readlink().parent for name in ("model.safetensors", "tokenizer.json")]
    assert sources == [snapshots / COMMITS["main"], snapshots / COMMITS["v2"]]
    assert not (sources[1] / "model.safetensors").exists()
    unplug()
    assert locate_model(config).path == folder
