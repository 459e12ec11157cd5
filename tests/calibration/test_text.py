import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

from aquaserve.calibration.text import file_rows, sample_tokens
from aquaserve.calibration.writing import ESSAYS, SKETCHES
from aquaserve.config.settings import ModelConfig
from aquaserve.system.errors import UserError


def test_each_row_of_a_file_begins_as_the_tokenizer_begins_a_text(tiny, tmp_path):
    (tmp_path / "text").write_text("abcdefghij")
    a = file_rows(tmp_path / "text", tiny[0], 4, 99)[0][1]
    assert file_rows(tmp_path / "text", tiny[0], 4, 10) == [[1, a, a + 1, a + 2], [1, a + 3, a + 4, a + 5], [1, a + 6]]


def test_json_lines_give_the_tokens_of_their_text(tiny, tmp_path):
    (tmp_path / "text").write_text("ab\n\ncd")
    (tmp_path / "records").write_text('{"text": "ab"}\n{"text": "cd"}\n')
    assert file_rows(tmp_path / "records", tiny[0], 4, 99) == file_rows(tmp_path / "text", tiny[0], 4, 99)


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


def test_styles_share_the_rows(tiny):
    model = ModelConfig(tiny[0])
    mixed = sample_tokens(model, 3000, styles=(ESSAYS, SKETCHES))
    assert mixed[:2].equal(sample_tokens(model, 2048))
    assert mixed[2:].equal(sample_tokens(model, 1024, styles=(SKETCHES,)))
    assert sample_tokens(model, 3000, styles=(ESSAYS, ESSAYS, SKETCHES)).equal(mixed)


def test_sketches_open_on_words_of_the_vocabulary():
    words = ["?", "The", "According", "to", "Born", "in", "history", "of", "In", "Lisbon", "Copper", "x9", "the"]
    core = Tokenizer(WordLevel({word: i for i, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = Whitespace()
    openings = SKETCHES.openings(PreTrainedTokenizerFast(tokenizer_object=core), 50)
    assert {words[opening[-1]] for opening in openings} == {"According", "Born", "Lisbon", "Copper"}
