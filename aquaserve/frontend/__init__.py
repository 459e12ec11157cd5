"""The one generation path: validate, render, tokenize, submit, detokenize, stop and parse tool calls."""
