"""What all searches share: their flow, their budget and their storage."""
