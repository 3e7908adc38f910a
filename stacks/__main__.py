"""Declares the queues, storage and runs of the selected stack's file."""

import trainstack

trainstack.declare_stack()
