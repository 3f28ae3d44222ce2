"""Choosing the culprits where ranks disagree: a vote, and named heuristics for what a vote leaves open."""
