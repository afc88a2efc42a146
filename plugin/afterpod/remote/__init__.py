"""How `kubectl afterpod` reaches the archives in a cluster."""
