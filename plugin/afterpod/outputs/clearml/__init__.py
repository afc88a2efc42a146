"""Reports failed pods to their ClearML tasks."""
