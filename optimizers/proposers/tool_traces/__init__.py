"""Finding, with no model, chains of tool calls that lead from a question to its answer."""
