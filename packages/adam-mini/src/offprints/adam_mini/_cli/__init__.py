"""The command `adam-mini`: parse, load, call and report."""
