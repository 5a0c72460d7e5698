"""Training with TRL: the base of trainers on preference pairs, and a `train` command's parts."""
