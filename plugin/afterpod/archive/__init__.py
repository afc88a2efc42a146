"""The files on disk: their layout, the commit, the index, and their maintenance."""
