"""One file for each family of output: its formats, their readers, and the roles of its phrases."""
