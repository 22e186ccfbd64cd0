"""Which candidates are worth trying? Each search is one proposer."""
