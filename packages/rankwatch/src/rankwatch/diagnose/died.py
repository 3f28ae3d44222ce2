"""The entry point of `builtin.died`."""

from rankwatch.diagnose.builtin import died

RANKWATCH_API = 1
rankwatch_diagnose = died.rankwatch_diagnose
