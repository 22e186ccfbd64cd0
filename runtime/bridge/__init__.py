"""All use of DSPy's private API. No other package imports it."""
