"""Jobs on the toy framework."""

import os
import sys
import textwrap

from watched import SUPPORT

HEALTHY = """
for step in range(3):
    toy.collective("all_reduce")
print("done", flush=True)
"""
HANGS = """
for step in range(3):
    if (toy.rank, step) == (1, 2):
        toy.collective("barrier")  # !
    toy.collective("all_reduce")
"""
STALLS = """
if toy.rank == 1:
    time.sleep(600)  # !
toy.collective("all_reduce")
"""


def job(scratch, body, ranks=3, name="job.py"):
    (scratch / name).write_text(f"import os, signal, sys, time\nimport toy\ntoy.init()\n{textwrap.dedent(body)}")
    return [sys.executable, "-m", "toy", str(ranks), name]


def env(*folders, **extra):
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, SUPPORT / "toy"])), **extra}


def install_plugin(folder, group, source, name="extra"):
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(f"from rankwatch import *\nRANKWATCH_API = 1\n{textwrap.dedent(source)}")
    return folder
