"""Fitting a `Classifier`: its logistic regression, and when and how it queries the model."""
