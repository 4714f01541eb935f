"""Maester: a PyTorch-native trainer for pretraining Llama and Gemma 3."""
