"""Where does a model's code run?"""
