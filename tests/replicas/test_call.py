import json

import pytest

from aquaserve.replicas.call import Call

ASKED = {"role": "user", "content": "Name a fish."}


def transcript(**fields):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    return Call({"path": path}, json.dumps(fields).encode()).transcript()


@pytest.mark.parametrize(
    ("field", "first", "later", "other"),
    [
        ("messages", [ASKED], [dict(reversed(ASKED.items())), {"role": "assistant"}], [ASKED | {"role": "system"}]),
        ("prompt", "Name", "Name a fish", "Nome a fish"),
        ("prompt", ["Name", "b"], "Name a fish", "b"),
        ("prompt", [1, 2], [1, 2, 70000], [1, 23]),
        ("prompt", [[1, 2]], [1, 2, 3], [[2, 1]]),
    ],
)
def test_only_a_later_turn_with_the_same_salt_continues_a_transcript(field, first, later, other):
    beginning = transcript(**{field: first}, temperature=0)
    assert transcript(**{field: later}, cache_salt=None).startswith(beginning)
    assert not transcript(**{field: later}, cache_salt="a tenant").startswith(beginning)
    assert not transcript(**{field: other}).startswith(beginning)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/health"])
def test_a_bad_body_has_no_transcript_and_raises_nothing(path):
    values = ["null", "7", "[]", "[-1]", "[1e99]", f"[{2**70}]", "[{}]", "[[[]]]", '"\\ud800"', "[" * 9999]
    bodies = ["", "{", "[]", "7", "{}", *(f'{{"prompt": {value}, "messages": [{value}]}}' for value in values)]
    assert {Call({"path": path}, body.encode()).transcript() for body in bodies} == {None}
