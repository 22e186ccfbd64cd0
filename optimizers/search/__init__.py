"""The course of one `compile`, which puts a proposer, the race and the store together."""
