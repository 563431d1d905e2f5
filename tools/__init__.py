"""What `make generate` and the emulated tests run."""
