"""The kernel language, its compiler and cache, and the thread pool. Knows no operator."""
