import sys

import torch
import transformers

torch.manual_seed(0)
config = transformers.GPT2Config(
    n_layer=2, n_embd=32, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
data = [{"input_ids": ids, "labels": ids} for ids in map(torch.clone, torch.randint(100, (32, 12)))]
arguments = transformers.TrainingArguments(
    sys.argv[1],
    torch_compile=True,
    per_device_train_batch_size=4,
    num_train_epochs=1,
    learning_rate=1e-3,
    logging_steps=1,
    report_to=[],
    use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
torch.save(torch.tensor(losses), f"{sys.argv[1]}/result.pt")
