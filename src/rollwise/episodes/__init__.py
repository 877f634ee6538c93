"""Several turns with tools or an environment."""
