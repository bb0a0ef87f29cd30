# LoRA on an 8B model, on one GPU of 24 GB.
model_name: meta-llama/Llama-3.1-8B-Instruct
lora: true
output_dir: runs/8b
