"""Reading users' files, and storing results."""
