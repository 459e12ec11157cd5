import random
from itertools import islice, pairwise, takewhile

from aquaserve.bench.load import as_call
from aquaserve.bench.prose import TextGenerator
from aquaserve.bench.workloads import SHAPES, Turn, Users, WorkloadShape, repeated, synthetic_conversations


def words(text):
    return len(text.split())


def conversations(shape, spread=0, seed=0):
    rng = random.Random(seed)
    return synthetic_conversations(shape, spread, TextGenerator(words, rng), rng)


def prompts(source, count):
    return [as_call(conversation[0], chat=False).prompt for conversation in islice(source, count)]


def shared(texts):
    columns = zip(*(text.split() for text in texts), strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def longest_shared(texts):
    return max(shared(pair) for pair in pairwise(sorted(texts)))


def test_prose_has_the_length_asked_for():
    prose = TextGenerator(words, random.Random(0))
    for length in (*range(2, 60), 4096):
        assert length <= words(prose.write(length, " And then?")) <= length + 1


def test_prompts_share_no_prefix_that_a_cache_could_use_even_between_runs():
    assert (
        longest_shared([text for seed in (0, 1) for text in prompts(conversations(SHAPES["chat"], 0, seed), 500)]) < 16
    )


def test_a_seed_repeats_the_prompts():
    assert prompts(conversations(SHAPES["chat"]), 3) == prompts(conversations(SHAPES["chat"]), 3)


def test_a_shared_prefix_is_shared_and_the_rest_is_not():
    texts = prompts(conversations(SHAPES["shared-prefix"]), 20)
    assert 2048 <= shared(texts) <= longest_shared(texts) < 2048 + 16


def test_lengths_spread_on_both_sides():
    lengths = [turn.max_tokens for (turn,) in islice(conversations(WorkloadShape(10, 100), spread=0.5), 200)]
    assert 50 <= min(lengths) < 60 and 140 < max(lengths) <= 150


def test_a_turn_waits_for_the_last_ones_reply_and_carries_it():
    users = Users(conversations(WorkloadShape(20, 5, turns=2)))
    first, other = users.take(), users.take()
    assert len(other[0].messages) == 1
    users.answer(first, "Yes.")
    second = users.take()
    assert second[0].messages[:2] == (*first[0].messages, {"role": "assistant", "content": "Yes."})
    assert second[0].messages[2:] == first[1].messages
    users.answer(second, "No.")
    assert len(users.take()[0].messages) == 1


def test_a_users_prompts_go_as_they_are_and_then_with_a_new_opening_each_pass():
    own = [Turn(({"role": "user", "content": text},), 1) for text in ("a", "b")]
    texts = prompts(repeated(own, random.Random(0)), 6)
    assert texts[:2] == ["a", "b"] and [text[-2:] for text in texts[2:]] == ["\na", "\nb"] * 2
    assert texts[2][:-1] == texts[3][:-1] != texts[4][:-1]
