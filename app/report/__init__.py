"""A search's report as one HTML page."""
