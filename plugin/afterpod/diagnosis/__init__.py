"""From the end of a log to the error that explains the failure, with no I/O.

`sampling` chooses the lines and `window` cleans them. `scanner` finds every error report in them by
the table in `rules`, `roles` says whether each gives a cause or only follows from one, and
`aftermath` whether the program went on after it. `failed_checks` picks the report that failed a
build, or else `episodes` the one that ended the program.
`engine.diagnose` runs these steps for one container, and `culprit` compares a workload's pods.
"""
