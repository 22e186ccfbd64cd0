"""How is a tool described and called?"""
