import os
import shutil

import pytest

from aquaserve.replicas import files
from aquaserve.replicas.files import Files, read_piece
from aquaserve.system.errors import UserError

CONTENTS = {"config.json": b"{}", "empty.txt": b"", "model.safetensors": bytes(range(250))}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 100)
    monkeypatch.setenv("AQUASERVE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model").mkdir()
    for name, data in (CONTENTS | {"optimizer.pt": b"not needed"}).items():
        (tmp_path / "model" / name).write_bytes(data)
    return Files.of_model(tmp_path / "model")


@pytest.fixture
def origin(model, tmp_path):
    """The node that has the files, once this one has not."""
    return model.folder.rename(tmp_path / "origin")


def reader(origin):
    return lambda path, offset: read_piece(origin / path.name, offset)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_files_that_a_node_sees_are_used_where_they_are(model):
    assert model.here(None) == model.folder


def test_files_that_a_node_lacks_are_copied_once(model, origin):
    copy = model.here(reader(origin))
    assert contents(copy) == CONTENTS
    assert model.here(None) == copy


def test_another_model_of_the_same_size_at_the_same_path_is_not_taken_for_it(model, origin):
    shutil.copytree(origin, model.folder)
    (model.folder / "model.safetensors").write_bytes(bytes(250))
    os.utime(model.folder / "model.safetensors", (0, 0))
    assert contents(model.here(reader(origin))) == CONTENTS


def test_a_copy_that_falls_short_is_an_error_and_is_made_again(model, origin):
    with pytest.raises(UserError, match=r"config\.json has changed"):
        model.here(lambda path, offset: b"")
    assert contents(model.here(reader(origin))) == CONTENTS
