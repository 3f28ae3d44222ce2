"""Declaring groups through the API, beside torch's `new_group`."""

import math
import resource

from launch import launch

PATIENCE = 20

resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)

print(f"{'1,000 groups of 2 ranks':28}{'time':>12}{'descriptors':>13}{'threads':>9}")
seconds = {}
for how, title in (("torch", "new_group"), ("api", "subgroup")):
    with launch(2, "declare", how, watched=False, script="api_job.py") as job:
        seconds[how] = float(job.until("@seconds"))
        print(f"{title:28}{seconds[how] * 1e3:9.1f} ms{job.until('@descriptors'):>13}{job.until('@threads'):>9}")
print(f"subgroup is {seconds['torch'] / seconds['api']:.0f} times as fast\n")

print("3 overlapping pairs, declared by their members in different orders, and used")
for how, title in (("torch", "use_local_synchronization"), ("api", "subgroup")):
    with launch(3, "overlap", how, watched=False, group_timeout=PATIENCE, script="api_job.py") as job:
        taken = float(job.until("@seconds"))
        print(f"{title:28}" + (f"hangs until its timeout of {PATIENCE} s" if math.isinf(taken) else f"{taken:.3f} s"))
