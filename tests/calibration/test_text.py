import pytest

from aquaserve.calibration.text import file_rows, read_text, sample_tokens
from aquaserve.engine.config import ModelConfig
from aquaserve.errors import UserError

TEXT = "naïve 猫\n\nend\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, ending):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café".encode("latin-1"), "not UTF-8"),
        ("plain".encode("utf-16-le"), "NUL"),
        (b" \n", "no text"),
        (None, "No such"),
    ],
)
def test_a_file_that_is_not_text_is_refused_with_the_cause(tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "text")


def test_each_row_of_a_file_begins_as_the_tokenizer_begins_a_text(tiny, tmp_path):
    (tmp_path / "text").write_text("abcdefghij")
    a = file_rows(tmp_path / "text", tiny[0], 4, 99)[0][1]
    assert file_rows(tmp_path / "text", tiny[0], 4, 10) == [[1, a, a + 1, a + 2], [1, a + 3, a + 4, a + 5], [1, a + 6]]


def test_too_little_data_says_how_much_is_needed(tiny, tmp_path):
    (tmp_path / "text").write_text("x" * 1500)
    with pytest.raises(UserError, match="needs 2,048 at the least"):
        sample_tokens(ModelConfig(tiny[0]), 9000, tmp_path / "text")


def test_a_model_writes_the_same_varied_text_for_a_seed(tiny):
    first, again, other = (sample_tokens(ModelConfig(tiny[0]), 1500, seed=seed) for seed in (0, 0, 1))
    assert first.shape == (2, 1024)
    assert first.equal(again)
    assert (first != other).float().mean() > 0.8
    assert (first[0] != first[1]).float().mean() > 0.8
