"""Outputs send archived records elsewhere: one driver, and one file for each destination."""
