"""The entry point of `builtin.stalled`."""

from rankwatch.diagnose.builtin import stalled

RANKWATCH_API = 1
rankwatch_diagnose = stalled.rankwatch_diagnose
