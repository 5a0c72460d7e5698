"""Readers of poset files, and of private records in data frames, rows and files."""
