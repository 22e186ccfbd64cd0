"""How is a classifier tuned? By cross-validation, with few calls to the model."""
