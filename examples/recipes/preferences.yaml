# Learns which of two answers people prefer, on a CPU. A row: {"prompt": ..., "chosen": ..., "rejected": ...}
task: dpo
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: true
output_dir: runs/preferences
