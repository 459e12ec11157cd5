"""The load tester. It knows a server only through OpenAI's HTTP API."""
