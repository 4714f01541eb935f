"""The transformers backend, which trains transformers' own module for a model without a family.

The module keeps its code and gives up its weights. Those belong to Maester's layers, so that
sharding, optimizers, LoRA and checkpoints treat them as any others. Read the files in this order:

- `modules.py` makes transformers' module from a config, and `tiny.py` shrinks a config.
- `anatomy.py` finds out on a tiny copy what the parameters are, and what follows the lm_head.
- `decoder.py` and `holders.py` put Maester's layers around the module, and `interfaces.py` gives it
  Maester's attention and grouped matmuls.
- `forms.py` tries the ways of running it, and takes the fastest one that computes the same.
"""
