"""What happens to closed files: retention, compression, verify and purge."""
