"""The command `rm-contrast`: parse, load, call and report."""
