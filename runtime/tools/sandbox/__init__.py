"""The sandbox that runs a model's code, and the test runner built on it."""
