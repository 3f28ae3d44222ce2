"""The entry point of `builtin.lost_node`."""

from rankwatch.diagnose.builtin import lost_node

RANKWATCH_API = 1
rankwatch_diagnose = lost_node.rankwatch_diagnose
