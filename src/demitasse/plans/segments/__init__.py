"""Plans for ragged rows."""
