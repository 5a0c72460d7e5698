"""The models under audit: a local one, a server or a function."""
