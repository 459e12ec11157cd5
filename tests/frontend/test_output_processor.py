import random

from aquaserve.frontend.output_processor import OutputProcessor
from aquaserve.tokenizer.tokenizer import Tokenizer
from aquaserve.worker.request import EngineOutput
from tests.server.replies import inputs_of, prepare
from tests.tokenizer import tiny_tokenizers


def run(inputs, tokens, finish="length", **body):
    """The deltas of a choice for which the engine draws these tokens."""
    plan = prepare(inputs, **body)
    choice, deltas = OutputProcessor(plan, 0, 0, inputs.tokenizer.vocabulary), []
    for count, token in enumerate(tokens, 1):
        if not choice.finish:
            deltas.append(choice.push(EngineOutput(0, token, finish=finish if count == len(tokens) else None)))
    return deltas


def joined(deltas):
    return "".join(delta.text for delta in deltas)


def processor(pretrained):
    return inputs_of(Tokenizer(pretrained))


def test_a_chat_is_the_tokenizers_own_decoding_up_to_the_stop_string(make_pretrained):
    pretrained, rng = make_pretrained(), random.Random(0)
    inputs = processor(make_pretrained())
    fragments = ["the", " other", " ", "\n", "é", "日本語", "🙂", "🙃", "<|turn|>"]
    for _ in range(300):
        tokens = pretrained.encode("".join(rng.choices(fragments, k=8)), add_special_tokens=False)
        text = pretrained.decode(tokens, skip_special_tokens=True)
        start = rng.randrange(len(text))
        stop = text[start : start + rng.randint(1, 5)] + rng.choice(["", "", "!"])
        deltas = run(inputs, tokens, messages=[{"role": "user", "content": "x"}], stop=stop)
        assert joined(deltas) == text.partition(stop)[0]
        assert [delta.finish for delta in deltas] == [None] * (len(deltas) - 1) + ["stop" if stop in text else "length"]


def test_a_completion_goes_on_from_its_prompt_wherever_that_is_cut(make_pretrained):
    pretrained = make_pretrained()
    inputs, text = processor(make_pretrained()), "the fox 語🙂 jumps over"
    tokens = pretrained.encode(text, add_special_tokens=False)
    for cut in range(1, len(tokens)):
        starts = (pretrained.decode(tokens[:end]) for end in range(cut, 0, -1))
        whole_characters = next(start for start in starts if "\ufffd" not in start)
        assert whole_characters + joined(run(inputs, tokens[cut:], prompt=tokens[:cut])) == text
        assert joined(run(inputs, tokens[cut:], prompt=tokens[:cut], echo=True)) == text


def test_the_token_that_stops_a_choice_is_counted_but_not_shown():
    pretrained = tiny_tokenizers.byte_level()
    tokens = pretrained.convert_tokens_to_ids(list("abc"))
    deltas = run(processor(pretrained), tokens, finish="stop", prompt="x", stop="bX")
    assert [(delta.text, delta.num_tokens) for delta in deltas] == [("a", 1), ("", 1), ("b", 1)]


def test_a_stop_string_is_text_within_min_tokens():
    pretrained = tiny_tokenizers.byte_level()
    tokens = pretrained.convert_tokens_to_ids(list("a.b.c.d"))
    assert joined(run(processor(pretrained), tokens, prompt="x", stop=".", min_tokens=2)) == "a.b"


def test_the_rest_of_a_message_keeps_its_leading_space(make_pretrained):
    pretrained = make_pretrained()
    start, whole = (pretrained.encode(text, add_special_tokens=False) for text in ("the", "the other one"))
    messages = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "the"}]
    deltas = run(processor(make_pretrained()), whole[len(start) :], messages=messages, continue_final_message=True)
    assert joined(deltas) == " other one"
