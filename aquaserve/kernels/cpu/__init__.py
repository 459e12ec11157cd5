"""Vectorized, threaded C++ kernels, and the tape that replays a step without Python."""
