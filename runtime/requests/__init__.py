"""What happens around one request?"""
