"""A lexicon that compiles nothing until a file exists. Apart from its test, so that a child imports little."""

import time

from aquaserve.engine.grammar import Lexicon


class GatedLexicon(Lexicon):
    def __init__(self, tokens, gate):
        super().__init__(tokens, frozenset())
        self.gate = gate

    def __reduce__(self):
        return GatedLexicon, (self.tokens, self.gate)

    def compile(self, source):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().compile(source)
