"""Every operation of a step, in PyTorch (the reference), C++ and Triton."""
