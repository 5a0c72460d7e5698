"""The command `xgnncert`: parse, load, call and report."""
