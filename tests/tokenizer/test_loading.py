import json

import pytest
import tokenizers
from tokenizers import Regex, pre_tokenizers

from aquaserve.system.errors import UserError
from aquaserve.tokenizer.loading import load_tokenizer
from aquaserve.tokenizer.tokenizer import Tokenizer
from tests.tokenizer import tiny_tokenizers

TEXT = "the other  one's 12345 naïve\n\ncaféThe 日本語 🙂"


def save(folder, pretrained, named_class, **config):
    pretrained.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": named_class}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def splitting(pattern):
    pretrained = tiny_tokenizers.byte_level()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    pretrained.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return pretrained


@pytest.mark.parametrize("named_class", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_byte_level_file_is_used_whole_whatever_class_its_config_names(tmp_path, named_class):
    file = save(tmp_path, splitting(r"\p{L}{1,2}|\P{L}"), named_class)
    tokenizer = Tokenizer.load(tmp_path)
    tokens = tokenizer.encode(TEXT, 999, add_bos=False).tokens
    assert list(tokens) == file.encode(TEXT, add_special_tokens=False).ids
    assert b"".join(map(tokenizer.vocabulary.bytes_of, tokens)).decode() == TEXT


def widened(pretrained):
    """transformers looks for Mistral's faulty regex only in a vocabulary of its size."""
    core = json.loads(pretrained.backend_tokenizer.to_str())
    vocab = core["model"]["vocab"]
    vocab |= {f"unused{i}": i for i in range(len(vocab), 100_001)}
    return tiny_tokenizers._wrap(tokenizers.Tokenizer.from_str(json.dumps(core)))


@pytest.mark.parametrize(
    ("family", "pieces"),
    [("mistral", ["one", "Two", "1", "2"]), ("mistral3", ["one", "Two", "1", "2"]), ("llama", ["oneTwo", "12"])],
)
def test_mistrals_byte_level_tokenizer_alone_gets_the_regex_that_it_was_trained_with(tmp_path, family, pieces):
    pretrained = widened(splitting(r"\p{L}+|\p{N}{1,3}"))
    save(tmp_path, pretrained, "PreTrainedTokenizerFast", model_type=family, transformers_version="4.50.0")
    split = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer.pre_tokenize_str("oneTwo12")
    assert [piece for piece, _ in split] == pieces


def test_mistrals_sentencepiece_tokenizer_is_left_as_it_is(tmp_path):
    pretrained = widened(tiny_tokenizers.sentencepiece(metaspace=True))
    file = save(tmp_path, pretrained, "PreTrainedTokenizerFast", model_type="mistral", transformers_version="4.42.0")
    assert load_tokenizer(tmp_path).encode(TEXT) == file.encode(TEXT).ids


@pytest.mark.real_model
def test_smollm2_is_tokenized_as_its_own_file_says(smollm):
    text = TEXT + " 1  23\n 4"
    assert (
        load_tokenizer(smollm).encode(text)
        == tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids
    )


def test_a_vision_models_chat_template_is_found_in_its_processors_file(tmp_path):
    pretrained = tiny_tokenizers.byte_level()
    pretrained.chat_template = None
    pretrained.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    assert load_tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "Q: hi"


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UserError, match="Git LFS pointer"):
        load_tokenizer(tmp_path)
