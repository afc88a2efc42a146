"""The filter role: records from Fluent go back to it with their pod's workload and status."""
