"""Tools: their schemas, calls, approvals and provided values."""
