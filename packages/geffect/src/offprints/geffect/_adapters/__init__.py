"""What plugs into Transformers' `Trainer`."""
