"""What may be spent?"""
