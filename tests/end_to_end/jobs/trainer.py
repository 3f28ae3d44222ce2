"""The Hugging Face Trainer on a small GPT-2. Each rank writes its losses and a digest of its weights."""

import gc
import hashlib
import os
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_positions=16, n_embd=32, n_layer=2, n_head=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 100, (32, 16))]
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=1,
    save_steps=3,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
losses.append(trainer.evaluate(rows[:6])["eval_loss"])
weights = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))
Path(f"result-{os.environ['RANK']}").write_text("\n".join([*map(float.hex, losses), weights.hexdigest()]))

# A thread of gloo's that frees a tensor while Python exits aborts the process. The threads end when the group is freed.
del trainer
gc.collect()
torch.distributed.destroy_process_group()
