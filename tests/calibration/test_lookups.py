import argparse
import re
from pathlib import Path

import pytest
import torch

from aquaserve.calibration import calibrate
from aquaserve.calibration.lookups import FORMS, insert_lookups
from aquaserve.config.paging import PAGE, SINKS
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.tokenizer.loading import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_tokenizer(tiny[0])


@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_each_entry_comes_again_a_page_or_more_later_and_the_text_keeps_its_order(tokenizer, seed):
    row = tokenizer(argparse.__doc__.replace("\n", " ")).input_ids[:2048]
    woven = insert_lookups(tokenizer, row, seed)
    assert len(woven) == len(row) and woven[:SINKS] == row[:SINKS]
    text = tokenizer.decode(woven)  # one token a character
    entries = list(re.finditer(r"\n[^\n]+\n", text))
    firsts, seconds = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    planted, repeated = [entry[0] for entry in firsts], [entry[0] for entry in seconds]
    assert len(set(planted)) == len(planted) >= 10
    assert sorted(planted) == sorted(repeated) and planted != repeated
    assert seconds[0].start() - firsts[-1].end() >= PAGE
    assert tokenizer.decode(row).startswith(re.sub(r"\n[^\n]+\n", "", text))


@pytest.mark.parametrize("text", ["1 + " * 400, "too short for lookups " * 15])
def test_a_row_with_no_words_or_no_room_is_left_alone(tokenizer, text):
    row = tokenizer(text).input_ids
    assert insert_lookups(tokenizer, row, 0) == row


@pytest.mark.parametrize(("data", "varied"), [(None, [0, 1, 2, 3, 4, 5]), (Path("text"), [1, 3, 5])])
def test_calibration_fits_on_varied_text_but_measures_its_loss_on_plain_text(
    tiny, tokenizer, monkeypatch, data, varied
):
    row = torch.tensor(tokenizer(argparse.__doc__).input_ids[:1024], dtype=torch.int32)
    monkeypatch.setattr(calibrate, "sample_tokens", lambda *args: row.repeat(8, 1))
    monkeypatch.setattr(calibrate, "calibrate_on", lambda model, rows, *_: rows)
    rows = calibrate.calibrate(ModelConfig(tiny[0]), CalibrationConfig(), data)
    assert [i for i, found in enumerate(rows) if not found.equal(row)] == varied
