"""Watch the frameworks for loops, and tell a window of their boundaries.

Each framework's finder wraps functions that every step goes through, and changes no argument and no
result. `loops` is what they share, and `install` sets them up.
"""
