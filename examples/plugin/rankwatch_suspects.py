"""Keeps the culprits' hosts in the run folder's suspects.txt, for a scheduler's script to exclude."""

from rankwatch import Report, Verdict, hookimpl

RANKWATCH_API = 1


@hookimpl
def rankwatch_report(verdict: Verdict) -> Report:
    hosts = sorted({process.host for process in verdict.processes})
    return Report("suspects.txt", "".join(f"{host}\n" for host in hosts))
