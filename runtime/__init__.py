"""What patterns stand on: budgets, run records, models and the adapter."""
