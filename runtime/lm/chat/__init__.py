"""The client for chat completions servers, on DSPy's lm15."""
