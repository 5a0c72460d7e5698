"""The command `sahara`: parse, load, call and report."""
