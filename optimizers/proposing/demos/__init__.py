"""The parts of a search for demos."""
