"""`transformers`' Llama under Accelerate, with SDPA attention, fused AdamW, and batches that cost nothing to load."""

import sys

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

from trainstack_trainer.options import LlamaOptions, LlamaShape, parse_options


def their_llama(shape: LlamaShape) -> LlamaForCausalLM:
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn,
        vocab_size=shape.vocab,
        tie_word_embeddings=shape.tied,
        rms_norm_eps=1e-5,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return LlamaForCausalLM(config)


def train(options: LlamaOptions) -> None:
    accelerator = Accelerator(cpu=True)
    model = their_llama(options.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, betas=(0.9, 0.95), fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)
    batches = torch.randint(256, (options.steps, options.micro_batch, options.sequence_length))
    for step, tokens in enumerate(batches, start=1):
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), options.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        if step % options.log_every == 0:
            accelerator.print(f"step {step}/{options.steps}  loss {loss.item():.4f}", flush=True)
    accelerator.end_training()


if __name__ == "__main__":
    train(parse_options(sys.argv[1]))
