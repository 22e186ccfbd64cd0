"""The types that patterns exchange with a model, and each role's own signature."""
