import re

import pytest

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import ModelConfig
from aquaserve.evaluation.reader import EngineReader
from aquaserve.evaluation.recall import build_haystacks, recall
from aquaserve.models.loading.model import load_model
from aquaserve.tokenizer.loading import load_tokenizer
from aquaserve.tokenizer.tokenizer import Tokenizer


def test_facts_lie_at_many_depths_and_are_asked_for_a_page_after_the_last(tiny):
    tokenizer = load_tokenizer(tiny[0])
    stacks = build_haystacks(tokenizer, [tokenizer("~" * 1999).input_ids], 2000, 45)
    assert [len(stack.answers) for stack in stacks] == [20, 20, 5]
    for tokens, answers in stacks:
        text = tokenizer.decode(tokens[1:])  # one token a character
        assert len(tokens) == 2000
        planted = [text.index(tokenizer.decode(tokens[answer.start - 15 : answer.stop])) for answer in answers]
        assert all(re.fullmatch(r" \d{4}", tokenizer.decode(tokens[a.start : a.stop])) for a in answers)
        assert min(planted) < 50 and 900 < max(planted) < answers[0].start - PAGE


@pytest.mark.real_model
def test_a_real_model_recalls_planted_facts_and_not_absent_ones(smollm):
    tokenizer = load_tokenizer(smollm)
    (stack,) = build_haystacks(tokenizer, [tokenizer(re.__doc__).input_ids[:600]], 600, 6)
    readers = {"exact": EngineReader(load_model(ModelConfig(smollm)), None, "exact", 600, Tokenizer.load(smollm))}
    assert sum(recall(readers, [stack])["exact"]) >= 4
    stack.tokens[: stack.answers[0].start - PAGE] = [tokenizer(" the").input_ids[0]] * (stack.answers[0].start - PAGE)
    assert sum(recall(readers, [stack])["exact"]) == 0
