"""The command line: each verb parses its flags, makes one call and sets the exit code."""
