"""Fits a small regression with Accelerate, and continues from its own checkpoint after a restart."""

import argparse
import json
import os
from pathlib import Path

import torch
from accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    accelerator = Accelerator()
    train(accelerator, arguments.steps, arguments.lr, arguments.out / "checkpoint.pt")
    accelerator.end_training()


def train(accelerator: Accelerator, steps: int, lr: float, checkpoint: Path) -> None:
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model, optimizer = accelerator.prepare(network, torch.optim.AdamW(network.parameters(), lr))
    done = 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint, map_location="cpu")
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done + 1, steps + 1):
        torch.manual_seed(step * accelerator.num_processes + accelerator.process_index)
        inputs = torch.randn(64, 16, device=accelerator.device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if accelerator.is_main_process and (step % 50 == 0 or step == steps):
            with open(os.environ["TRAINSTACK_METRICS"], "a") as metrics:
                print(json.dumps({"step": step, "loss": loss.item()}), file=metrics)
            torch.save((step, network.state_dict(), optimizer.state_dict()), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)


if __name__ == "__main__":
    main()
