"""Finds, orders and filters log lines, and says whether they are complete."""
