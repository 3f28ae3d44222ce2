"""pipelined.py CHUNKS MICROBATCHES [DEED WHERE STAGE MICROBATCH]: fleet's pipeline, healthy or with one fault."""

import os
import sys
import time

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from pipelines import own_position, tell

RANK, RANKS = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
CHUNKS, MICROBATCHES = map(int, sys.argv[1:3])
WIDTH = 4

audit = []
is_armed = False


def raises():
    raise ValueError("a bad sample")  # !


def sleeps():
    time.sleep(600)  # !


def passing(where, stage, microbatch):
    if is_armed and sys.argv[4:] == [where, str(stage), str(microbatch)]:
        globals()[sys.argv[3]]()
    if is_armed and "RANKWATCH_SPOOL" in os.environ:
        audit.append([where, stage, microbatch, own_position(RANK)])


def microbatch_of(batch):
    """Each sample's first number."""
    return int(batch.numpy()[0, 0])


class Layer(paddle.nn.Layer):
    def __init__(self, stage):
        super().__init__()
        paddle.seed(stage)
        self.linear, self.stage = paddle.nn.Linear(WIDTH, WIDTH - 1), stage

    def forward(self, batch):
        microbatch = microbatch_of(batch)
        passing("forward", self.stage, microbatch)
        output = self.linear(batch).tanh()
        if not output.stop_gradient:
            output.register_hook(lambda _: passing("backward", self.stage, microbatch))
        return paddle.concat([batch[:, :1], output], axis=1)


def loss(output, target):
    passing("loss", RANKS * CHUNKS - 1, microbatch_of(output))
    return ((output - target) ** 2).mean()


if standin := sys.modules.get("paddle_standin"):
    # The layers compute on the host, so it has to wait for what a GPU's kernels would.
    launch = standin._launch
    standin._launch = lambda *arguments: (launch(*arguments), standin.synchronize())
os.environ.setdefault("PADDLE_TRAINER_ENDPOINTS", ",".join(f"127.0.0.1:{rank + 1}" for rank in range(RANKS)))
dist.ParallelEnv._device_id = 0  # PipelineLayer asks for it, and the CPU build has none
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"pp_degree": RANKS, "pp_configs": {"use_batch_p2p_comm": "GPU" in os.environ}}
strategy.pipeline_configs = {"accumulate_steps": MICROBATCHES, "micro_batch_size": 2}
fleet.init(is_collective=True, strategy=strategy)
layers = [LayerDesc(Layer, stage) for stage in range(RANKS * CHUNKS)]
model = PipelineLayer(layers, RANKS, loss_fn=loss, seg_method="layer:Layer", num_virtual_pipeline_stages=CHUNKS)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=model.parameters()))
model = fleet.distributed_model(model)
batch = paddle.arange(MICROBATCHES, dtype="float32").repeat_interleave(2).unsqueeze(1).tile([1, WIDTH])
model.train_batch([batch, batch], optimizer)
is_armed = True
model.train_batch([batch, batch], optimizer)
last = model.eval_batch([batch, batch], compute_loss=True)
tell(rank=RANK, schedule=type(model).__name__, loss=last.item(), audit=audit)
