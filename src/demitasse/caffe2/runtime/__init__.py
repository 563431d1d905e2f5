"""What runs nets: operator schemas, workspaces and executors."""
