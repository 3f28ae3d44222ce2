"""The entry point of `builtin.deadlock`."""

from rankwatch.diagnose.builtin import deadlock

RANKWATCH_API = 1
rankwatch_diagnose = deadlock.rankwatch_diagnose
