# LoRA on a 70B model, sharded over eight GPUs of 80 GB. Add -nd 8, or start it with your launcher.
model_name: meta-llama/Llama-3.3-70B-Instruct
lora: true
fsdp: true
output_dir: runs/70b
