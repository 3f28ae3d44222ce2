"""The entry point of `builtin.unknown`."""

from rankwatch.diagnose.builtin import unknown

RANKWATCH_API = 1
rankwatch_diagnose = unknown.rankwatch_diagnose
