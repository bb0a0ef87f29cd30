# Teaches a small model to turn a cafe order into a till ticket. make_orders.py wrote the rows.
model_name: HuggingFaceTB/SmolLM2-135M
train_path: examples/orders_train.jsonl
test_path: examples/orders_test.jsonl
output_dir: runs/demo
lora: true
lr: 1e-3
warmup_steps: 3
batch_size_per_device: 8
num_epochs: 2
eval_at_start: true
eval_steps: 10
num_samples: 2
max_new_tokens: 16
