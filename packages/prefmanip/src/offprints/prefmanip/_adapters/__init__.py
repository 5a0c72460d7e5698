"""Local models, servers, and users' catalogue files."""
