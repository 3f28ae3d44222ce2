"""Tasks that are not tests. Run them through ./dev."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PACKAGES = sorted(str(path.parent) for path in Path("packages").glob("*/pyproject.toml"))
PLUGINS = sorted(str(path.parent) for path in Path("plugins").glob("*/pyproject.toml"))
BENCHMARKS = (
    "latency",
    "idle",
    "overhead",
    "overhead-paddle",
    "overhead-nccl",
    "groups",
    "calls",
    "cluster",
    "stragglers",
    "dumps",
    "soak",
    "bare-torch",
    "bare-paddle",
    "bare-mpi",
    "traces",
    "schedules",
)
ON_ONE_MACHINE = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def install_with_torch(session: nox.Session) -> None:
    session.install("torch==2.13.0", "numpy", *PACKAGES)


@nox.session
def demo(session: nox.Session) -> None:
    """Watch a real job hang and get its verdict."""
    env = ON_ONE_MACHINE
    if session.posargs == ["paddle"]:
        session.install("paddlepaddle==3.3.1", *PACKAGES)
        flags = ["--nproc_per_node", "3", "--host", "127.0.0.1", "--log_dir", session.create_tmp()]
        job = ["python", "-m", "paddle.distributed.launch", *flags, "examples/train_paddle.py"]
        env = {**env, "PADDLE_DISTRI_BACKEND": "gloo"}
    elif session.posargs in ([], ["torch"]):
        install_with_torch(session)
        job = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3", "examples/train.py"]
    else:
        session.error(f"there is no demo of {' '.join(session.posargs)}. Choose torch or paddle.")
    session.run("rankwatch", "run", "--on-fault", "kill", "--", *job, env=env, success_codes=[3])


@nox.session
def bench(session: nox.Session) -> None:
    """Run the named benchmarks, or all."""
    if unknown := set(session.posargs) - set(BENCHMARKS):
        session.error(f"no benchmark is called {', '.join(sorted(unknown))}. Choose from: {', '.join(BENCHMARKS)}")
    for name in session.posargs or [name for name in BENCHMARKS if name != "overhead-nccl"]:
        script, _, kind = name.partition("-")
        if kind == "paddle":
            session.install("paddlepaddle==3.3.1", *PACKAGES)
        else:
            install_with_torch(session)
        if script in ("bare", "traces"):
            session.install("mpich", "plugins/rankwatch-mpi", "plugins/rankwatch-bench")
        if script == "schedules":
            session.install("plugins/rankwatch-pipeline")
        session.run("rankwatch", "build", silent=True)
        session.run("python", f"benchmarks/{script}.py", *filter(None, [kind]), env=ON_ONE_MACHINE)


@nox.session
def build(session: nox.Session) -> None:
    """Build each distribution into dist/."""
    session.install("build")
    for package in PACKAGES + PLUGINS:
        session.run("python", "-m", "build", "--outdir", "dist", package, silent=True)
