"""What each operator means: its signature, checks, shape, cost, gradient and plan."""
