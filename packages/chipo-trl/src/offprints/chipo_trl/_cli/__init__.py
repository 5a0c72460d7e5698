"""The command `chipo-trl`: parse, load, call and report."""
