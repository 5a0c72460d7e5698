"""What works on a user's torch module: the wrapper, its layers' roles, and stacked copies."""
