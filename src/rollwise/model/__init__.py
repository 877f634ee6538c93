"""A transformers model, with a packed forward pass and a chunked head."""
