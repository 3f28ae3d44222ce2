"""The backend of `rankwatch.init("paddle")`."""
