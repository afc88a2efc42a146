"""The one model of pods and their runs: how records group, and how a run is judged."""
