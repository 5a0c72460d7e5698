"""The command `gsbak`: parse, load, call and report."""
