"""The parts that a decoder layer is built from."""
