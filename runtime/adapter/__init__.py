"""The lean adapter: signatures to prompts and schemas, replies to typed values."""
