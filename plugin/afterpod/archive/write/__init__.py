"""The commit: batches in, synced files and the writer's state out."""
