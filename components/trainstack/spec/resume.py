"""How a script that does not look for its own checkpoint is told to go on from it."""

from pydantic import Field

from trainstack.spec.base import Model
from trainstack.spec.values import Name, Words


class Resume(Model):
    if_exists: Name = Field(description="A glob that matches the script's checkpoints.")
    args: Words = Field(description="Arguments that are added when it matches.")
