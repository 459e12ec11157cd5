import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from aquaserve.system.errors import UserError
from aquaserve.tokenizer.detokenizer import Detokenizer, Vocabulary
from tests.tokenizer import tiny_tokenizers

FRAGMENTS = [
    "the",
    " quick",
    " ",
    "  ",
    "\n",
    "\t",
    "é",
    "ï",
    "日",
    "本語",
    "🙂",
    "👩‍👩‍👧",
    "\ufffd",
    "\0",
    "<0x41>",
    "</s>",
    "Ġ",
]


def stream(vocabulary, tokens):
    detokenizer = Detokenizer(vocabulary)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_pieces_join_to_the_tokenizers_own_decoding_of_any_text(make_pretrained):
    backend = make_pretrained().backend_tokenizer
    vocabulary, rng = Vocabulary(backend), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))
        tokens = backend.encode(text, add_special_tokens=rng.random() < 0.5).ids
        assert "".join(stream(vocabulary, tokens)) == backend.decode(tokens, skip_special_tokens=False), text


def check_any_tokens(backend):
    vocabulary, rng = Vocabulary(backend), random.Random(1)
    for _ in range(1000):
        limit = rng.choice([300, backend.get_vocab_size() + 20])  # single bytes come first
        tokens = [rng.randrange(limit) for _ in range(rng.randrange(16))]
        assert "".join(stream(vocabulary, tokens)) == backend.decode(tokens, skip_special_tokens=False), tokens


def test_byte_level_pieces_join_to_the_tokenizers_own_decoding_of_any_tokens():
    check_any_tokens(tiny_tokenizers.byte_level().backend_tokenizer)


@pytest.mark.real_model
def test_smollm2_is_decoded_as_its_tokenizer_does(smollm):
    backend = AutoTokenizer.from_pretrained(smollm).backend_tokenizer
    check_any_tokens(backend)
    vocabulary = Vocabulary(backend)
    for token in range(backend.get_vocab_size()):
        assert vocabulary.bytes_of(token).decode(errors="replace") == backend.decode([token], skip_special_tokens=False)


def test_only_the_start_of_a_character_is_held_back():
    backend = tiny_tokenizers.sentencepiece().backend_tokenizer
    vocabulary = Vocabulary(backend)

    def pieces(data):
        return stream(vocabulary, [backend.token_to_id(f"<0x{byte:02X}>") for byte in data])

    assert pieces("a語".encode()) == ["a", "", "", "語", ""]
    assert pieces(b"\x80\xffa") == ["\ufffd", "\ufffd", "a", ""]
    assert pieces(b"\xe8\xe8\xe8a") == ["", "\ufffd", "\ufffd", "\ufffda", ""]
    assert pieces(b"a\xe8\xaa") == ["a", "", "", "\ufffd"]


def test_every_byte_level_token_has_a_label_of_its_own():
    backend = tiny_tokenizers.byte_level().backend_tokenizer
    labels = set(map(Vocabulary(backend).label, range(backend.get_vocab_size())))
    assert len(labels) == backend.get_vocab_size()
    assert {" the", "<s>", "bytes:\\xe6"} <= labels


def test_a_decoder_that_cannot_be_streamed_is_refused_by_name():
    backend = Tokenizer(models.WordPiece({"a": 0}, unk_token="a"))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(UserError, match="WordPiece"):
        Vocabulary(backend)
