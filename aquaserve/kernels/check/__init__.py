"""Holds a back end to the reference on seeded random work. Start-up, the tests and the GPU check all run these."""
