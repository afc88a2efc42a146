"""Turns the query service's answers into text, tables and HTML."""
