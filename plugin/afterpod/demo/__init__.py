"""`afterpod demo`: recordings of failed pods from a real cluster, and their replay."""
