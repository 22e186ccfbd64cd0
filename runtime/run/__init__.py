"""One call of a pattern: its roles, state, streaming and conversation."""
