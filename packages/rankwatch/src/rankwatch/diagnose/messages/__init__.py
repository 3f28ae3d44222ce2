"""The words of the built-in verdicts. Each module's `describe` words the facts of the rule with the same name."""
