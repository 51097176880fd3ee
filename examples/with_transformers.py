"""torchrun --standalone --nproc-per-node 2 examples/with_transformers.py

Train a tiny language model to count, with a maximum number of tokens per batch.
"""

import time

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import rankwise
from rankwise.transformers import Trainer


def collate_batch(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.where(tokens > 0, -100)}


texts = [{"input_ids": torch.arange(start, stop)} for start in range(1, 30) for stop in range(start + 2, 32)]
config = GPT2Config(vocab_size=32, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
trainer = Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments("checkpoints", num_train_epochs=4, learning_rate=1e-2, use_cpu=True, ddp_backend="gloo"),
    data_collator=collate_batch,
    train_dataset=texts,
    batch_sampler=rankwise.TokenBatchSampler([len(text["input_ids"]) for text in texts], max_tokens=128),
)
trainer.train()
if trainer.is_world_process_zero():
    predictions = trainer.model.eval()(torch.arange(1, 31)[None]).logits[0].argmax(1)
    print(f"accuracy {(predictions == torch.arange(2, 32)).float().mean():.1%}")
trainer.accelerator.end_training()
time.sleep(0.5)  # gloo can abort a process that exits immediately after the Trainer's last collective.
