"""Training: a recipe, one learner's step, and the loop that feeds, watches and saves it."""
