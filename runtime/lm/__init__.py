"""The request pipeline: budgets, retries, rate limiting, caching and telemetry."""
