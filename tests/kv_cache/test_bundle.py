import hashlib
import json
import os
from dataclasses import astuple, replace

import pytest
import torch
from safetensors.torch import save_file

from aquaserve.kernels.layout import Heads
from aquaserve.kv_cache import bundle as module
from aquaserve.kv_cache.bundle import Loss, bundle_digest, load_bundle, save_bundle
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.system.errors import UserError

HEADS, NARROW = Heads(4, 2, 64, 1, torch.float32), Heads(1, 1, 64, 1, torch.float32)


@pytest.fixture
def path(tiny_bundle, tmp_path):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    return tmp_path / "bundle"


@pytest.fixture
def load(tiny_bundle):
    return lambda path: load_bundle(path, tiny_bundle.fingerprint, [3], HEADS)


def test_a_bundle_comes_back_whole(tiny_bundle, path, load):
    found = load(path)
    named = {"codes": (), "hot": (), "statistics": ()}
    assert replace(found, **named) == replace(tiny_bundle, **named)
    torch.testing.assert_close(*([astuple(b)[4:7]] for b in (found, tiny_bundle)), rtol=0, atol=0)


def test_format_version_1_opens(tmp_path):
    """Spelled out, since every later release must read it, and must know its model again."""
    save_file({"b": torch.arange(600.0).view(2, 300).bfloat16(), "a": torch.ones(3)}, tmp_path / "model.safetensors")
    fingerprint = "e4de5bcc745dc02e550dcce97b6e8a794cc1f5529ccfe4ce8e24a52a232c5943"
    tensors = {"grids": torch.zeros(512, 1).half()}
    for half, inputs in (("keys", 0), ("values", 64)):
        shapes = {"predict": (inputs, 64), "analyse": (64, 2), "synthesize": (2, 64)}
        parts = {name: torch.ones(shape).half() for name, shape in shapes.items()}
        parts |= {"mean": torch.ones(64), "widths": torch.tensor([3, 1]).int()}
        parts |= {"covariance": torch.ones(1, 64, 64), "fisher": torch.zeros(1, 64, 64)}
        parts |= {"hot_width": torch.tensor(4), "hot_analyse": torch.ones(1, 64, 64).half()}
        parts |= {"hot_synthesize": torch.zeros(1, 64, 64).half()}
        tensors |= {f"layers.0.{half}.{name}": tensor for name, tensor in parts.items()}
    losses = {"record": {"kl": 0.5, "perplexity_rise": 0.25, "tokens": 9, "context": 8}}
    fields = {"version": 1, "model": "m", "fingerprint": fingerprint, "method": "fisher", "bits": 2.0, "layers": 1}
    description = json.dumps(fields | {"losses": losses})
    parts = (f"{name} {list(t.shape)}".encode() + t.numpy().tobytes() for name, t in sorted(tensors.items()))
    checksum = hashlib.sha256(description.encode() + b"".join(parts)).hexdigest()
    save_file(tensors, tmp_path / "bundle", {"aquaserve_bundle": description, "sha256": checksum})

    found = load_bundle(tmp_path / "bundle", Checkpoint(tmp_path).fingerprint(), [1], NARROW)
    assert found.losses == {"record": Loss(0.5, 0.25, 9, 8)}
    assert found.codes[0].values.offset == 256 + 4 * 16
    assert found.statistics[0][1].covariance.all()
    assert (found.hot[0].keys.widths.tolist(), found.hot[0].keys.analyse.all()) == ([[4] * 4], True)
    assert (found.slices, found.recent) == (1, 0)
    assert bundle_digest(found) == "22262917d5d2c99d42c1a75f2775fe19aa33708dc5b4a26d5aa9a6f5315e6220"


@pytest.mark.parametrize("keep", [0, 5, 100, 0.5, -1])
def test_a_bundle_that_is_cut_short_says_so(path, load, keep):
    data = path.read_bytes()
    path.write_bytes(data[: int(keep * len(data)) if 0 < keep < 1 else keep])
    with pytest.raises(UserError, match="cut short"):
        load(path)


def test_a_flipped_bit_anywhere_is_noticed(path, load):
    data = path.read_bytes()
    for at in [*range(0, 6000, 97), *range(6000, len(data), len(data) // 9), data.index(b"tiny")]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(UserError):
            load(path)


def test_a_newer_bundle_asks_for_an_upgrade(tiny_bundle, path, load, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "FORMAT_VERSION", module.FORMAT_VERSION + 1)
        save_bundle(tiny_bundle, path)
    with pytest.raises(UserError, match="Upgrade aquaserve"):
        load(path)


def test_the_wrong_file_is_named_for_what_it_is(tiny, tiny_bundle, path, load):
    with pytest.raises(UserError, match=r"another model's weights \(tiny\)"):
        load_bundle(path, "other", [3], HEADS)
    with pytest.raises(UserError, match="shapes"):
        load_bundle(path, tiny_bundle.fingerprint, [3], NARROW)
    for other, message in (("model.safetensors", "not a calibration bundle"), ("none", "not exist"), (".", "folder")):
        with pytest.raises(UserError, match=message):
            load(tiny[0] / other)


def test_a_failed_write_leaves_the_old_bundle_and_nothing_else(tiny_bundle, path, load, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        save_bundle(replace(tiny_bundle, model="new"), path)
    assert load(path).model == "tiny"
    assert list(path.parent.iterdir()) == [path]
