"""Metrics, evaluation, and the searches that compile a program."""
