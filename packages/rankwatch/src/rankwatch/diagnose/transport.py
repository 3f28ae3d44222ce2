"""The entry point of `builtin.transport`."""

from rankwatch.diagnose.builtin import transport

RANKWATCH_API = 1
rankwatch_diagnose = transport.rankwatch_diagnose
