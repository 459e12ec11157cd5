import random

from aquaserve.frontend.stop_strings import StopStrings


def cut(text, stops):
    """The text before its first complete stop string, or None."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return None


def test_any_split_of_a_text_stops_at_the_same_place_and_holds_back_no_more_than_it_must():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("ab🙂", k=rng.randint(shortest, longest)))

    for _ in range(3000):
        stops = tuple(word(1, 5) for _ in range(rng.randrange(4)))
        scanner, seen, sent = StopStrings(stops), "", ""
        for piece in [word(0, 4) for _ in range(6)]:
            seen += piece
            sent += scanner.push(piece)
            if scanner.found:
                assert sent == cut(seen, stops)
                break
            assert cut(seen, stops) is None
            doubtful = max((n for stop in stops for n in range(len(stop)) if seen.endswith(stop[:n])), default=0)
            assert sent == seen[: len(seen) - doubtful]
        else:
            assert sent + scanner.flush() == seen


def test_a_stop_string_counts_only_if_it_ends_while_armed():
    scanner = StopStrings(("ab", "abc!"))
    assert scanner.push("ab", armed=False) + scanner.push("c a", armed=True) == "abc "
    assert not scanner.found
    assert scanner.push("b") == ""
    assert scanner.found
