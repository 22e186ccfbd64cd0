"""The adapter, which formats fields as a prompt and parses the reply."""
