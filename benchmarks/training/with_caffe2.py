from benchmarks.training.models import ways

__all__ = ["ways"]
