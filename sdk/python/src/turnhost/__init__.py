"""Python for turnhost.

A worker imports this module at each start, so it may import only the standard library.
"""
