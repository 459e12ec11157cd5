"""Text to tokens and back: tokenizers, chat templates, and the parsers of tool calls and reasoning."""
