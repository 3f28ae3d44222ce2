"""One job under many watchers: each reports through an exchange, and one of them judges."""
