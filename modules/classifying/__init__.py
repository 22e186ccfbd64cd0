"""The parts of `Classifier`."""
