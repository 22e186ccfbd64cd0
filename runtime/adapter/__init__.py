"""How do fields become a prompt, and a reply fields?"""
