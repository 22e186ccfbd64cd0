"""The artifact: a compiled program as one JSON file."""
