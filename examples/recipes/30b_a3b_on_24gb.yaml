# QLoRA on a mixture of experts with 30B parameters, on one GPU of 24 GB. It needs the extra `qlora`.
model_name: Qwen/Qwen3-30B-A3B
load_in_4bit: true
output_dir: runs/30b-a3b
