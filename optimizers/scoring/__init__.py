"""How good is a program, and how sure is that?"""
