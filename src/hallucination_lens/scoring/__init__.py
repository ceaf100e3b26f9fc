"""Scoring a user's table of questions."""
