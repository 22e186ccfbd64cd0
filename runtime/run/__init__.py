"""What does one call of a pattern remember?"""
