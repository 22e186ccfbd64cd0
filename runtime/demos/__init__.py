"""Which examples are like this input?"""
