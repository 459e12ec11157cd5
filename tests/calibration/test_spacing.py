import pytest

from aquaserve.calibration.sizes import PIECE
from aquaserve.calibration.spacing import respace
from aquaserve.config.paging import SINKS
from aquaserve.tokenizer.loading import load_tokenizer

TEXT = "It rained, so we left.\n\nWho knew?\n"
SPACED = [
    "It rained , so we left . \nWho knew ? \n",
    "It rained, so we left.\r\n\r\nWho knew?\r\n",
    "It rained, so we left. \nWho knew? \n",
    "It rained , so we left . Who knew ? ",
]


@pytest.mark.parametrize("first", range(len(SPACED)))
def test_each_piece_takes_the_next_spacing_and_the_row_keeps_its_start_and_length(smollm, first):
    tokenizer = load_tokenizer(smollm)
    row = [tokenizer.bos_token_id, *tokenizer(TEXT * 100).input_ids][: 2 * PIECE]
    respaced = respace(tokenizer, row, first)
    assert len(respaced) == len(row) and respaced[:SINKS] == row[:SINKS]
    text = tokenizer.decode(respaced, clean_up_tokenization_spaces=False)
    assert 0 < text.find(SPACED[first] * 5) < text.find(SPACED[(first + 1) % len(SPACED)] * 5)


def test_a_row_that_shrinks_is_made_up_to_its_length(tiny):
    tokenizer = load_tokenizer(tiny[0])
    row = tokenizer("one\n\n\n\n\n" * 30).input_ids
    assert len(respace(tokenizer, row, 3)) == len(row)
