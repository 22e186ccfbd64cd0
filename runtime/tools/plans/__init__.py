"""Validation and execution of plans of tool calls."""
