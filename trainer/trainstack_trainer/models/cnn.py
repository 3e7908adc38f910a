"""A small convolutional classifier of 28 x 28 grey images."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainstack_trainer.models.linear import Linear


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 20, 5)
        # With one channel both orders are the same in memory, but DDP warns unless the strides equal the gradient's.
        self.conv1.weight = nn.Parameter(self.conv1.weight.detach().to(memory_format=torch.channels_last))
        self.conv2 = nn.Conv2d(20, 50, 5)
        self.fc1 = Linear(4 * 4 * 50, 500)
        self.fc2 = Linear(500, 10)

    def forward(self, images_BHW: Tensor) -> Tensor:
        # With the channels last in memory, convolution and pooling take their vectorised paths.
        x_BCHW = images_BHW.unsqueeze(-1).permute(0, 3, 1, 2)
        for convolve in (self.conv1, self.conv2):
            # ReLU and pooling commute, and in this order ReLU sees a quarter of the values.
            x_BCHW = functional.max_pool2d(convolve(x_BCHW), 2).relu()
        logits: Tensor = self.fc2(self.fc1(x_BCHW.flatten(1)).relu())
        return logits
