"""How is a plan checked and carried out?"""
