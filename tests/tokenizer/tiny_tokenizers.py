"""Small tokenizers of the two kinds that the supported models use."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

BOS = 1
CONTROLS = ["<unk>", "<s>", "</s>", "<|turn|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>"]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
TAGS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content == 'refuse me' %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "<|turn|>{{ message.role }}{% if message.name %} {{ message.name }}{% endif %}: {{ message.content }}\n"
    "{% endfor %}{% if mood %}({{ mood }}){% endif %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
_CORPUS = ["the quick brown fox jumps over the lazy dog, and then the other one stops", "naïve café 日本語 日本 🙂 🙃"]


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return _wrap(tokenizer)


def sentencepiece(metaspace=False):
    """With byte fallback. Llama 2 adds its spaces in the normalizer, and later models in a Metaspace step."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(_CORPUS[:1], trainers.BpeTrainer(vocab_size=70, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*CONTROLS, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], "é", "本"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), unk_token="<unk>", byte_fallback=True))
    if metaspace:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Sequence([decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()])
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    # Older checkpoints match their control tokens after normalizing.
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=metaspace) for token in CONTROLS])
    return _wrap(tokenizer)


def tagged(special=False):
    """With a token for each tag of tool calls and of thought. Qwen's are not special, and Granite's and Llama's are."""
    pretrained = byte_level()
    pretrained.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in TAGS])
    return pretrained


KINDS = {"byte_level": byte_level, "sentencepiece": sentencepiece, "metaspace": lambda: sentencepiece(metaspace=True)}


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
