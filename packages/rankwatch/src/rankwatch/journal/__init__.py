"""The stored format of a rank's calls. docs/formats.md describes it."""
