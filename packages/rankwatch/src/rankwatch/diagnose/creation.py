"""The entry point of `builtin.creation_order`."""

from rankwatch.diagnose.builtin import creation_order

RANKWATCH_API = 1
rankwatch_diagnose = creation_order.rankwatch_diagnose
