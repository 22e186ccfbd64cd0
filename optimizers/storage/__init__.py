"""Where are a search's replies kept, and what has it spent?"""
