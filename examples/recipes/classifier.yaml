# Sorts short texts into classes, on a CPU. A row: {"text": "Where is my card?", "label": "card_arrival"}
task: classification
model_name: sentence-transformers/all-MiniLM-L6-v2
output_dir: runs/classifier
