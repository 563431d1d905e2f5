def as_bags(*a): return None
