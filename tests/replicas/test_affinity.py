import random
from collections import Counter

import pytest

from aquaserve.replicas.affinity import CROWD, Affinity

IDLE = {"a": 0, "b": 0, "c": 0}
SYSTEM = b"You are a fish. " * 100


def route(affinity, transcript, loads=IDLE):
    replica = affinity.choose(transcript, loads)
    affinity.remember(transcript, replica)
    return replica


@pytest.mark.parametrize("turn_bytes", [3, 1000])
def test_conversations_that_share_a_system_prompt_spread_and_then_stay(turn_bytes):
    rng, affinity, transcripts, homes = random.Random(0), Affinity(), {}, {}
    for number in rng.sample(range(60), 300, counts=[5] * 60):
        transcripts[number] = transcripts.get(number, SYSTEM) + rng.randbytes(turn_bytes)
        replica = route(affinity, transcripts[number])
        assert homes.setdefault(number, replica) == replica
    assert Counter(homes.values()) == dict.fromkeys(IDLE, 20)


def test_a_request_of_only_the_system_prompt_attracts_no_crowd():
    affinity = Affinity()
    route(affinity, SYSTEM)
    assert Counter(route(affinity, SYSTEM + b"%d?" % number) for number in range(30)) == dict.fromkeys(IDLE, 10)


def test_a_conversation_stays_though_its_client_rewrites_each_last_turn():
    rng, affinity = random.Random(0), Affinity()
    for number in range(CROWD):
        route(affinity, SYSTEM + b"%d" % number)
    history, replicas = SYSTEM + rng.randbytes(400), set()
    for _ in range(10):
        replicas.add(route(affinity, history + b"with retrieved text"))
        history += rng.randbytes(400)
    assert len(replicas) == 1


def test_a_conversation_leaves_only_an_overloaded_replica_and_stays_where_it_went():
    affinity = Affinity()
    affinity.remember(b"one", "a")
    assert route(affinity, b"one two", {"a": 23, "b": 10}) == "a"
    assert route(affinity, b"one two three", {"a": 24, "b": 10}) == "b"
    assert route(affinity, b"one two three four", {"a": 0, "b": 1}) == "b"


@pytest.mark.parametrize("transcript", [None, b"another", b"one two"])
def test_what_no_living_replica_holds_goes_to_the_idlest(transcript):
    affinity = Affinity()
    affinity.remember(b"one", "gone")
    assert affinity.choose(transcript, {"a": 2, "b": 1, "c": 3}) == "b"


def test_the_conversation_that_was_seen_longest_ago_is_forgotten_first():
    affinity, (x, y, z) = Affinity(capacity=250_000), (letter * 100_000 for letter in (b"x", b"y", b"z"))
    for transcript in (x, y, x, z):
        affinity.remember(transcript, "a")
    assert [affinity.choose(transcript, {"a": 1, "b": 0}) for transcript in (x, y, z)] == ["a", "b", "a"]
