"""A folder for the end of `sys.path`: a real package comes first, and a worker inherits it."""
