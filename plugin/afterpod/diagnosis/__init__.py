"""From the end of a log to the error that explains the failure, with no I/O.

`window` cleans the lines, `rules` finds every error report in them, `roles` says whether each
gives a cause or only follows from one, and `episodes` picks the one that ended the program.
`engine.diagnose` runs these steps for one container, and `culprit` compares a workload's pods.
"""
