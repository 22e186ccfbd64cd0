"""What surrounds the code that is running now?"""
