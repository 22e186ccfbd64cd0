"""Which candidate is best, found on as few runs as will tell?"""
