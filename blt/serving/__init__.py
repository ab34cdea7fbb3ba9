"""A server with OpenAI's completions API, on the engine."""
