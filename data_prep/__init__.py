"""Recipes that download a public data set and prepare it. Run them from the repository's root."""
