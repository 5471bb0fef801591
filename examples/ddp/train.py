"""Data-parallel training that can be interrupted at any moment, and ends with the same weights regardless."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pooldeck

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--save-every", type=int, default=10, help="Steps between checkpoints.")
parser.add_argument("--pause", type=float, default=0.5, help="Seconds after each step, to leave time to watch.")
options = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
run = pooldeck.init(params=vars(options))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

# The same path on every attempt. Resuming is just running this script again.
checkpoint, first_step = Path(os.environ["CHECKPOINT_ARTIFACT_PATH"], "latest.pt"), 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
    print(f"Rank {rank} resumes at step {first_step}.")

# DDP regroups its gradients after its first step unless told otherwise, which would change how sums are rounded.
parallel = DistributedDataParallel(model, find_unused_parameters=True)
for step in range(first_step, options.steps):
    # A batch follows from its step and rank, so there is no sampler to save.
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * world_size + rank)).to(device)
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log({"loss": loss.item()}, step=step)
    if rank == 0 and ((step + 1) % options.save_every == 0 or step + 1 == options.steps):
        # By renaming, so that an interruption never leaves half a checkpoint.
        draft = checkpoint.with_suffix(".draft")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}, draft)
        draft.replace(checkpoint)
        print(f"Saved step {step + 1}, with a loss of {loss.item():.4f}.")
    time.sleep(options.pause)

dist.barrier()
dist.destroy_process_group()
