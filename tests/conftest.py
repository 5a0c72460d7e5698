collect_ignore = ["llama_server"]  # They need that program: `nox -s llama_server` runs them.
