"""Matrix products, selection, and arithmetic on whole arrays."""
