"""A small convolutional classifier of 28 x 28 grey images."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainstack_trainer.models.linear import Linear


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 20, 5)
        self.conv2 = nn.Conv2d(20, 50, 5)
        for layer in (self.conv1, self.conv2):
            # Store the weights channels-last like the activations, or every pass would copy them and DDP would warn
            # about the gradients' strides.
            layer.weight = nn.Parameter(layer.weight.detach().to(memory_format=torch.channels_last))
        self.fc1 = Linear(4 * 4 * 50, 500)
        self.fc2 = Linear(500, 10)

    def forward(self, images_BHW: Tensor) -> Tensor:
        # With the channels last in memory, convolution and pooling take their vectorised paths.
        x_BCHW = images_BHW.unsqueeze(-1).permute(0, 3, 1, 2)
        for layer in (self.conv1, self.conv2):
            # Pooling commutes with the bias and with ReLU, which in this order see a quarter of the values.
            x_BCHW = functional.max_pool2d(functional.conv2d(x_BCHW, layer.weight), 2)
            x_BCHW = (x_BCHW + cast(Tensor, layer.bias).view(-1, 1, 1)).relu_()
        logits: Tensor = self.fc2(self.fc1(x_BCHW.flatten(1)).relu_())
        return logits
