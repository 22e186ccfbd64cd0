"""Errors, values, the run record, the call context and its ledger."""
