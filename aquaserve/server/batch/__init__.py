"""OpenAI's batch files, answered by the server's own routes with no socket."""
