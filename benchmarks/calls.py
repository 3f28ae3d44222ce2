"""A call through the API beside the same call on torch.distributed, in turns in one process, with no watcher."""

from launch import launch

print(f"{'':40}{'torch':>12}{'API':>12}{'added':>12}   ratio")
for ranks in (1, 2):
    with launch(ranks, "call", "", watched=False, script="api_job.py") as job:
        while line := job.until("@call"):
            *times, name = line.split(maxsplit=2)
            theirs, ours = (float(time) * 1e6 for time in times)
            title = f"{name}, {ranks} rank{'s' * (ranks > 1)}"
            print(f"{title:40}{theirs:9.1f} us{ours:9.1f} us{ours - theirs:+9.1f} us{ours / theirs:8.2f}", flush=True)
