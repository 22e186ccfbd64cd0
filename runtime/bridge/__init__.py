"""What do we take from DSPy's private parts? No other folder imports them."""
