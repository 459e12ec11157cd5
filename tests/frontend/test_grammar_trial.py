import json

import pytest

from aquaserve.frontend.grammar_trial import GrammarTrial

CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}}


@pytest.mark.parametrize("rule", [f"%json {json.dumps(CHAIN)}", f"/{'a?' * 100_000}/"], ids=["stack", "time"])
def test_a_grammar_that_crashes_or_hangs_the_compiler_is_refused_and_the_next_is_tried(rule):
    trial = GrammarTrial()
    try:
        hostile, plain = trial.fault(f"start: {rule}"), trial.fault('start: "a"')
        assert (hostile.result(), plain.result()) == ("it is too complex to compile", "")
        assert trial.fault(f"start: {rule}") is hostile
    finally:
        trial.close()
