"""Random search, its schedules and the token pool. They know nothing of models or text."""
