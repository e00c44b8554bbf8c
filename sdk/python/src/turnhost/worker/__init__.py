"""The kit for agent loops that run as turnhost workers. It needs only the standard library."""
