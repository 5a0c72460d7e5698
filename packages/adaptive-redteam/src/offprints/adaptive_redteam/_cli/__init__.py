"""The command `adaptive-redteam`: parse, load, call and report."""
