"""Files that run outside Rollwise. This folder goes on the PYTHONPATH of vLLM."""
