# Teaches a small chat model to turn a cafe order into a till ticket. make_orders.py wrote the spreadsheet.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_path: examples/orders.xlsx
prompt_field: Order
completion_field: Ticket
system_prompt: Write the till ticket for this order.
test_size: 0.15
output_dir: runs/orders
lora: true
replay: true
metrics: [exact_match]
eval_at_start: true
eval_steps: 40
num_samples: 2
max_new_tokens: 24
