"""The command `mcci`: parse, load, call and report."""
