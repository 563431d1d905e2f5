"""PyG as it comes."""
