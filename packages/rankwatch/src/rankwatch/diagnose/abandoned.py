"""The entry point of `builtin.abandoned_group`."""

from rankwatch.diagnose.builtin import abandoned_group

RANKWATCH_API = 1
rankwatch_diagnose = abandoned_group.rankwatch_diagnose
