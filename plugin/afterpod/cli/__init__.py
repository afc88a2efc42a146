"""The verbs, and how their answers are shown."""
