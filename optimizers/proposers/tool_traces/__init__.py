"""Search, without a model, for chains of tool calls that lead from a question to its answer."""
