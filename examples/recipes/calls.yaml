# Turns a request into a call in JSON, on a CPU. A row: {"prompt": "play some jazz\n", "completion": "{\"name\": ...}"}
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
lora: true
replay: true
metrics: [json]
output_dir: runs/calls
