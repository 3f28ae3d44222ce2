"""The entry point of `builtin.split_mismatch`."""

from rankwatch.diagnose.builtin import split_mismatch

RANKWATCH_API = 1
rankwatch_diagnose = split_mismatch.rankwatch_diagnose
