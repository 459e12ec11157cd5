"""A lexicon that compiles nothing until a file exists. Apart from its test, so that a child imports little."""

import time

from aquaserve.worker.grammar import GrammarVocabulary


class GatedVocabulary(GrammarVocabulary):
    def __init__(self, tokens, gate):
        super().__init__(tokens, frozenset())
        self.gate = gate

    def __reduce__(self):
        return GatedVocabulary, (self.tokens, self.gate)

    def compile(self, source):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().compile(source)
