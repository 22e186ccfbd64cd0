"""Tools: what a model may call, and calling it safely."""
