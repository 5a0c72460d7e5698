"""Documents, their files, and how Hugging Face models are run on them."""
