"""Files to prompts, and their order."""
