"""Plans for convolutions and pools."""
