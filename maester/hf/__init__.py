"""Hugging Face's formats: reading starting weights, and writing exports and PEFT adapters."""
