"""The entry point of `builtin.call_mismatch`."""

from rankwatch.diagnose.builtin import call_mismatch

RANKWATCH_API = 1
rankwatch_diagnose = call_mismatch.rankwatch_diagnose
