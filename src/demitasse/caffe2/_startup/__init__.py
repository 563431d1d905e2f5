"""A folder for `sys.path`, which a spawned worker inherits though it gets no importers."""
