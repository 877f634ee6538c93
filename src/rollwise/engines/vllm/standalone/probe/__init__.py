"""On the PYTHONPATH of `engine.command`, this folder makes it report its versions and exit."""
