"""Pure functions from a snapshot to a verdict.

`rules/` find faults and return facts, `messages/` put those into words, `builtin` offers each pair as a plugin, and
`engine` chooses among all plugins' verdicts. The other modules are the analyses that rules share.
"""
