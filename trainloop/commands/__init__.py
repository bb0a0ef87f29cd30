"""The commands besides finetune. Each imports torch only once its flags are in order."""
