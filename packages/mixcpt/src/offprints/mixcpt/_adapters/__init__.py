"""What plugs into TRL and Transformers, and the readers of users' data."""
