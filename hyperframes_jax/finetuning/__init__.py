"""Few-shot fine-tuning: add semantic classes to a pretrained camera model, from a few labelled objects."""
