"""Models on a server that speaks the chat completions API."""
