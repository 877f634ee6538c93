"""Models that score the student's tokens, beside the learner or over HTTP."""
